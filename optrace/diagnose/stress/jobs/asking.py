"""The jobs that find out about a call without judging it: what its reference returns, and how its kernel is called.

A *job* is a function `job(executor, case)`, whose executor has imported the user's modules. The *reference* is the
trusted function with which the kernel is compared. A `Trial` holds one case with its kernel and its reference. A
`Record` is the content of a case file, and its `outcome` says what the call returned and changed. A *path*, such as
`result[0]`, names one tensor in a result.
"""

from typing import NamedTuple

import numpy as np

from optrace.diagnose.reduce.outcome import without_result_values
from optrace.diagnose.reduce.probe import acceptance_from_run, needs_output_buffers
from optrace.diagnose.stress.valid_inputs.arrays import root_mean_square
from optrace.model.dtypes import DTYPES
from optrace.model.elements import Array
from optrace.model.errors import CaseError, Unsupported
from optrace.model.record import CallOutcome, Record
from optrace.replay.calling.exceptions import FunctionRaised
from optrace.replay.calling.placement import place_for_implementation
from optrace.replay.checking.observation import ObservedValue
from optrace.replay.executor import Executor
from optrace.replay.trial import Trial
from optrace.runtime import adapters
from optrace.store.case import Case


class ResultForm(NamedTuple):
    """What a reference's answer is like, apart from its sizes and its finite values."""

    dtypes_and_ranks: tuple[tuple[str, str, int], ...]  # the path, the dtype and the rank of each tensor in the result
    resized_inputs: frozenset[str]  # the inputs whose shape changed, as PyTorch does to an `out=` of the wrong shape
    outputs_with_nan: frozenset[str]  # the results, and the inputs that were written, that hold a NaN
    outputs_with_infinity: frozenset[str]
    # NumPy divided by zero or met a NaN, and an output has integers. Those cannot hold a NaN, so they may be
    # meaningless.
    has_undefined_integers: bool


class ReferenceAnswer(NamedTuple):
    """What a reference did with a call."""

    results: dict[str, Array]  # by path
    written_inputs: dict[str, Array]  # by name
    form: ResultForm

    @property
    def outputs(self) -> dict[str, Array]:
        return self.results | self.written_inputs

    @property
    def shapes(self) -> list[tuple[int, ...]]:
        """The shapes of the results."""
        return [array.shape for array in self.results.values()]

    def has_same_values(self, other: "ReferenceAnswer") -> bool:
        """Return whether two answers are equal, bit for bit."""
        outputs, other_outputs = self.outputs, other.outputs
        return outputs.keys() == other_outputs.keys() and all(
            have_same_bits(outputs[name], other_outputs[name]) for name in outputs
        )


class CallSetup(NamedTuple):
    """Facts about a case, its kernel and its reference, which decide how other calls may be derived from the case."""

    record: Record  # completed with what the framework knows of the op, such as how to generate valid inputs
    reference_result_form: ResultForm | None  # None if there is no reference
    written_inputs: frozenset[str]  # the inputs that the reference writes, or that the kernel may overwrite
    typical_result_magnitude: float  # the root mean square of the reference's smallest float output
    needs_output_buffers: bool  # The caller has to pass buffers for the outputs.
    # A case's `params` are optional values, which are passed only to a function that has a parameter of the same name.
    params_taken_by_kernel_and_reference: frozenset[str]
    framework_has_strides: bool  # The kernel's tensors have strides and addresses. JAX arrays have neither.
    is_on_cpu: bool
    needs_gradients: bool


def have_same_bits(first: Array, second: Array) -> bool:
    return first.shape == second.shape and first.tobytes() == second.tobytes()


def find_setup(executor: Executor, case: Case) -> CallSetup | None:
    """Return the facts about the case, or None if it cannot be run."""
    try:
        # The recorded results are removed. For a framework's own op, the trial then uses that op as the reference.
        trial = executor.set_up_trial(without_result_values(case))
        answer = run_reference(trial)[1] if trial.reference else None
    except (Unsupported, CaseError):
        return None
    record = trial.case.record
    # These are the tensors as the kernel will get them, with its framework and its device.
    placed = place_for_implementation(record.tensors, trial.kernel, trial.options.device).values()
    functions = [trial.kernel]
    if trial.reference and trial.reference.implementation:
        functions.append(trial.reference.implementation)
    return CallSetup(
        record,
        answer.form if answer else None,
        frozenset([*(answer.written_inputs if answer else ()), *trial.kernel.overwritable_inputs(record)]),
        _smallest_float_magnitude(answer) if answer else 0.0,
        needs_output_buffers(trial),
        frozenset(name for name in record.params if all(name in function.parameters for function in functions)),
        # A framework's adapter has `overwrite` only if its tensors can be written in place.
        framework_has_strides=all(hasattr(adapters.load(tensor.framework), "overwrite") for tensor in placed),
        is_on_cpu=all(tensor.device == "cpu" for tensor in placed),
        needs_gradients=bool(trial.inputs_to_differentiate()),
    )


def _smallest_float_magnitude(answer: ReferenceAnswer) -> float:
    floats = [array for array in answer.outputs.values() if DTYPES[array.dtype.name].is_float_or_complex]
    return min(map(root_mean_square, floats), default=0.0)


def ask_for_values(executor: Executor, case: Case) -> ReferenceAnswer | None:
    """Run only the reference. Return what it did, or None if it refuses the case."""
    try:
        trial = executor.set_up_trial(case)
        return run_reference(trial)[1] if trial.reference else None
    except (Unsupported, CaseError):
        return None


def ask_for_outcome(executor: Executor, case: Case) -> CallOutcome | None:
    """Return the reference's results as the case's outcome, or None if replay could not judge a kernel by them."""
    try:
        trial = executor.set_up_trial(case)
        if not trial.reference:
            return None
        # This gives the case's record, with the reference's results as its outcome.
        outcome = acceptance_from_run(trial, trial.reference.run(), with_values=True).record.outcome
    except (Unsupported, CaseError):
        return None
    # The outcome is marked as unfinished if the case does not declare the dtypes of its results.
    return None if outcome is None or outcome.unfinished else outcome


def gives_gradients(executor: Executor, case: Case) -> bool:
    """Return whether the kernel has a backward pass, even if that pass raises an exception."""
    try:
        return executor.set_up_trial(case).find_gradients_of_kernel() is not None
    except FunctionRaised:
        return True
    except (Unsupported, CaseError):
        return False


def run_reference(trial: Trial) -> tuple[Record, ReferenceAnswer]:
    """Run a trial's reference. Return the case's record with the shapes that the reference gave, and its answer."""
    assert trial.reference
    errors = []
    with np.errstate(divide="call", invalid="call", call=lambda kind, flag: errors.append(kind)):
        expected = trial.reference.run()
    # `acceptance.record` is the case's record, with the reference's results as its outcome.
    acceptance = acceptance_from_run(trial, expected)
    assert acceptance.record.outcome
    declared = (trial.case.record.tensors | acceptance.record.outcome.tensors).items()
    # A tensor with the role "scratch" is a workspace, whose values mean nothing after the call.
    scratch = {name for name, tensor in declared if tensor.role == "scratch"}
    results, changed = _arrays_of(expected.returned_values, scratch), _arrays_of(expected.changed_inputs, scratch)
    floats = {
        name: array for name, array in (results | changed).items() if DTYPES[array.dtype.name].is_float_or_complex
    }
    with np.errstate(all="ignore"):
        form = ResultForm(
            tuple((path, array.dtype.name, array.ndim) for path, array in results.items()),
            acceptance.resized_inputs,
            outputs_with_nan=frozenset(name for name, array in floats.items() if np.isnan(array).any()),
            outputs_with_infinity=frozenset(name for name, array in floats.items() if np.isinf(array).any()),
            has_undefined_integers=bool(errors) and len(floats) < len(results | changed),
        )
    return acceptance.record, ReferenceAnswer(results, changed, form)


def _arrays_of(outputs: dict[str, ObservedValue], left_out: set[str]) -> dict[str, Array]:
    return {name: output.array for name, output in outputs.items() if output.array is not None and name not in left_out}
