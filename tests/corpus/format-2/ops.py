"""The ops of the stored cases beside this file. Running it recorded them, with format 2."""

import ml_dtypes
import numpy as np

import optrace


@optrace.op
def widen(x):
    return x.astype(np.float32)


@optrace.op
def narrow(x):
    return x.astype(ml_dtypes.float6_e2m3fn)


if __name__ == "__main__":
    with optrace.capture(2):
        for name in ("int2", "uint2", "float6_e3m2fn", "float8_e3m4", "float8_e4m3", "float8_e4m3b11fnuz"):
            widen(np.array([0, 1, 1]).astype(getattr(ml_dtypes, name)))
        narrow(np.array([0.25, -1.5, 7], np.float32))
