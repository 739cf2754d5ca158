"""Writing and loading small prototxt cases."""

from pathlib import Path

import optrace

CLEAN = """op_name: "scale"
input {
  id: "x"
  shape: {
    dims: 3
  }
  layout: LAYOUT_ARRAY
  dtype: DTYPE_FLOAT
  value_f: 1
  value_f: -2.5
  value_f: 4
}
output {
  id: "y"
  shape: { dims: 3 }
  layout: LAYOUT_ARRAY
  dtype: DTYPE_FLOAT
  value_h: "40000000" value_h: "c0a00000" value_h: "41000000"
}
scale_param { factor: 2 }
test_param {
  error_func: DIFF1
  error_threshold: 0.003
  baseline_device: GPU
}
"""


def load(text):
    """Return the case in a prototxt with this text."""
    Path("case.prototxt").write_bytes(text.encode())
    (case,) = optrace.load("case.prototxt")
    return case


def tensor(side, dims, body="", dtype="FLOAT", strides=None, name=None):
    """Return the text of an `input` or `output` block."""
    shape = f"dims: {list(dims)} dim_stride: {list(strides or ())}"
    return f'\n{side} {{ id: "{name or side}" shape {{ {shape} }} dtype: DTYPE_{dtype} {body} }}\n'


def values(dims, body, dtype="FLOAT", strides=None):
    """Return the array that a kernel gets for an input block with this body."""
    (array,), _ = load('op_name: "f"' + tensor("input", dims, body, dtype, strides)).arguments()
    return array


def uniform(low, high, seed=233, more=""):
    """Return the text of a uniform `random_data` block."""
    return f"random_data {{ seed: {seed} lower_bound: {low} upper_bound: {high} distribution: UNIFORM {more} }}"


def scale(x, factor):
    """The correct kernel for `CLEAN`."""
    return x * factor
