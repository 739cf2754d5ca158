"""The ways in which the judge can learn more about one output of an op, by having the op run again.

A *nudge* (`InputNudge`) describes how the inputs or the arithmetic of one such run are changed.
"""

from collections.abc import Callable
from typing import NamedTuple, TypeAlias

from optrace.metrics.arithmetic import PLAIN_ARITHMETIC, Arithmetic
from optrace.metrics.default.nudges import InputNudge
from optrace.model.dtypes import DType
from optrace.model.elements import Array

# Such a function returns the reference's result in float64, with this nudge or with none. It returns None if the
# reference cannot give that result.
RunInFloat64: TypeAlias = Callable[[InputNudge | None], Array | None]
# Such a function returns one output of an op on changed inputs, or None if the op gives no result for them.
RunOnChangedInputs: TypeAlias = Callable[[InputNudge], Array | None]


class FloatInput(NamedTuple):
    """One float input of a call, with the values that it had before the call."""

    name: str
    dtype: DType
    values: Array
    is_written: bool = False  # whether the output that is being judged is this input, after the call


class OutputContext(NamedTuple):
    """What can be learnt about one output, besides its expected values. The functions are called only if needed."""

    run_in_float64: RunInFloat64 = lambda nudge: None  # the reference's result in float64
    recorded_result: Callable[[], Array | None] = lambda: None  # It gives None if there is no reference.
    arithmetic: Arithmetic = PLAIN_ARITHMETIC  # any lower precision in which the op may be computed
    kernel_result: RunOnChangedInputs = lambda nudge: None  # the kernel's own result, from changed inputs
    largest_output: Callable[[], float] = lambda: 0.0  # the largest expected value among all outputs of the call
    # whether the call's inputs have far more floats of 16 bits than wider ones
    has_mostly_16_bit_inputs: Callable[[], bool] = lambda: False
    is_written_input: bool = False  # whether the output is an input that the call has written to
    inputs_of_same_shape: Callable[[], list[FloatInput]] = list  # the float inputs that have the output's shape
