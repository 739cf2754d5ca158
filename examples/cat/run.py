"""Write the shapes as cases, and replay `torch.cat` against an independent reference, demanding an rms of 0.

    python examples/cat/run.py [--impl FILE] [--max-elements N] [--dir DIR]

The cases hold no values, only how to generate them, so each takes a few hundred bytes.
"""

import argparse
import json
import math
import subprocess
import sys
import tempfile
from pathlib import Path

from shapes import SHAPES

HERE = Path(__file__).parent
DTYPES = ("float32", "float16", "bfloat16")
HUNDREDTHS = {"kind": "uniform", "low": -0.99, "high": 1.0, "step": 0.01}  # 0.01 times an integer in -99..99


def joined(shapes, dim):
    return [sum(shape[axis] for shape in shapes) if axis == dim else size for axis, size in enumerate(shapes[0])]


def case(network, dim, shapes, dtype):
    inputs = {f"x{i}": {"dtype": dtype, "shape": shape, "distribution": HUNDREDTHS} for i, shape in enumerate(shapes)}
    return {
        "format": 1,
        "op": "cat",
        "args": [[{"tensor": name} for name in inputs], dim, {"tensor": "out"}],
        "criteria": {"rms": 0},
        "meta": {"network": network},
        "tensors": inputs | {"out": {"dtype": dtype, "shape": joined(shapes, dim), "role": "out"}},
    }


def write_cases(folder, max_elements):
    folder.mkdir(parents=True, exist_ok=True)
    for number, (network, dim, shapes) in enumerate(SHAPES):
        for dtype in DTYPES if math.prod(joined(shapes, dim)) <= max_elements else ():
            (folder / f"{number:02}_{network}_{dtype}.json").write_text(json.dumps(case(network, dim, shapes, dtype)))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--impl", default=HERE / "kernel.py")
    parser.add_argument("--max-elements", type=float, default=math.inf, help="leave out larger cases")
    parser.add_argument("--dir", help="keep the cases here")
    options, others = parser.parse_known_args()
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(options.dir or scratch) / "cat"
        write_cases(folder, options.max_elements)
        replay = ["replay", folder, "--impl", options.impl, "--ref", HERE / "reference.py", "--strict", *others]
        sys.exit(subprocess.call([sys.executable, "-m", "optrace", *replay]))


if __name__ == "__main__":
    main()
