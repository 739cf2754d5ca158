"""A stand-in for `ml_dtypes`, for a script that shows a kernel's failure where optrace is not installed.

It gives the real types if ml_dtypes is installed. Otherwise it gives structured dtypes that only hold the bits.
"""

from importlib import import_module
from typing import Any

import numpy as np

from optrace.model.dtypes import DTYPES


def __getattr__(name: str) -> Any:
    if name not in DTYPES:
        raise AttributeError(name)
    try:
        return getattr(import_module("ml_dtypes"), name)
    except (ImportError, AttributeError):
        return np.dtype([(name, f"u{DTYPES[name].size}")])
