"""Computing, in a worker process, what a repro script cannot: generated inputs, and the reference's answers.

A *repro script* shows a kernel's failure where optrace is not installed. It has no *reference*, which is the trusted
function with which the kernel is compared. So every answer that judging may ask of the reference is saved beforehand,
as `Expectations`.

Judging also asks for answers after a `SmallChange` of the inputs, which is None, a nudge or a jitter. A *nudge* shows
how sensitive the op is to rounding. A *jitter* shows *kinks*: points with several valid gradients, as relu has at 0.

A `Trial` holds one case with its kernel and its reference. A `Record` is the content of a case file. An `ObservedCall`
holds all that one call returned or changed. A `GradientRequest` says which gradients to compute.
"""

from contextlib import suppress
from functools import partial
from typing import NamedTuple

from msgspec.structs import replace

from optrace.diagnose.repro.expected import Expectations, SavedGradients, SavedObservation, SavedOutput
from optrace.diagnose.repro.gradient_requests import find_gradient_requests
from optrace.diagnose.repro.saved import gradients_key, gradients_key_in_double
from optrace.metrics.default.nudges import InputNudge
from optrace.metrics.reruns.escalation import nudges_for
from optrace.model.dtypes import DTYPES, numpy_dtype
from optrace.model.elements import Array
from optrace.model.errors import CaseError, Unsupported, UsageError
from optrace.model.record import Record, StoredValues, Tensor
from optrace.replay.calling.widening import can_widen
from optrace.replay.checking.observation import CallInputs, ObservedCall, ObservedValue
from optrace.replay.executor import Executor
from optrace.replay.gradients.comparing import coarsest_eps, inputs_to_jitter
from optrace.replay.gradients.jitter import TINY_STEP, jitter_lines
from optrace.replay.gradients.observing import ObservedGradients
from optrace.replay.gradients.passes import NoBackwardPass
from optrace.replay.gradients.reference import GradientReference, SmallChange
from optrace.replay.gradients.request import GradientRequest
from optrace.replay.op_knowledge import declared_compute_dtype, recorded_autocast_dtype
from optrace.replay.options import FLOAT64_REFERENCE, ReplayOptions
from optrace.replay.reference import Reference
from optrace.replay.trial import Trial
from optrace.replay.workers.death import WorkerDeath
from optrace.replay.workers.pool import WorkerPool
from optrace.runtime.build import check_buildable
from optrace.store import values
from optrace.store.case import Case, map_tensors

# A tensor this small is written as readable numbers.
_MOST_ELEMENTS_AS_NUMBERS = 256
_MOST_NUDGED_ELEMENTS = 2**18  # Six results of this size in float64 add 12 MB to a script.
_MOST_JITTERED_ELEMENTS = 2**15  # The 48 gradients of this size that show the kinks of a 16-bit op add as much.


class ScriptData(NamedTuple):
    """A case's record, the reference's answers, and the files of tensor values to which both refer."""

    record: Record
    expectations: Expectations
    value_files: dict[str, bytes]


def prepare_script_data(case: Case, options: ReplayOptions) -> ScriptData:
    """Return all the data that a script needs. Raises `UsageError` if no script can be written for the case."""
    if case.status != "ok":  # A recorded exception would excuse the same exception in the kernel.
        case = Case(replace(case.record, outcome=None), case.path, case.id, source=case.source)
    collect = partial(_collect_in_worker, find_gradient_requests(case, options))
    with WorkerPool(options) as pool:
        result = pool.run(partial(collect, with_reference=True), case)
        # With no kernel or reference from the user, the framework's own op was the reference. It may be what fails.
        if not isinstance(result, ScriptData) and not (options.kernel_modules or options.reference_names):
            result = pool.run(partial(collect, with_reference=False), case)
    if isinstance(result, ScriptData):
        return result
    # A `WorkerDeath` means that the worker process crashed or hung.
    reason = result.verdict().reason if isinstance(result, WorkerDeath) else result
    raise UsageError(f"cannot write a script for {case}: {reason}")


def _collect_in_worker(
    requests: list[GradientRequest], executor: Executor, case: Case, *, with_reference: bool
) -> ScriptData | str:
    """Return the data, or the reason why there can be none."""
    try:
        return _DataCollector(executor.set_up_trial(case, with_reference)).collect(requests)
    except (Unsupported, CaseError) as error:
        return str(error)


class _DataCollector:
    """Encodes all the values of one trial, and gathers the value files that this makes."""

    def __init__(self, trial: Trial) -> None:
        self._case = trial.case
        self._reference = trial.reference
        # A trial with no usual reference may still have one that is used only for results in float64.
        self._reference_in_double = trial.reference or trial.float64_only_reference
        self._reference_names = (FLOAT64_REFERENCE,) if trial.options.wants_builtins_in_float64 else ()
        self._gradient_reference = trial.gradient_reference()
        # This is a less precise dtype in which the case lets the kernel compute, or None.
        self._compute_dtype = declared_compute_dtype(trial.case.record, trial.options.device)
        self._autocast_dtype = recorded_autocast_dtype(trial.case.record)  # the dtype of matrix products, or None
        self._files: values.ValueFiles = {}

    def collect(self, requests: list[GradientRequest]) -> ScriptData:
        """Return the data, with the gradients that these requests ask for."""
        with self._case.errors_as_unreadable():
            record = map_tensors(self._case.record, self._encode_recorded)
            expectations = Expectations(self._generate_inputs())
        if self._reference:
            observation = self._save(self._reference.run())
            expectations = replace(
                expectations,
                reference_call=observation,
                is_builtin_reference=self._reference.is_builtin,
                reference_names=self._reference_names,
            )
        # `can_widen` says whether any input or output is less precise than float64.
        if self._reference_in_double and can_widen(self._case.record):
            in_double = self._answers_in_double(self._reference_in_double)
            expectations = replace(expectations, reference_calls_in_double=in_double)
        if requests and self._gradient_reference:
            gradients: dict[str, SavedGradients] = {}
            for request in {gradients_key(request): request for request in requests}.values():
                gradients |= self._gradient_answers(self._gradient_reference, request)
            is_builtin = self._gradient_reference.is_builtin
            expectations = replace(expectations, gradients=gradients, is_builtin_reference=is_builtin)
        files = {name: bytes(data) for name, data in self._files.items()}
        return ScriptData(record, expectations, files)

    def _encode_recorded(self, name: str, tensor: Tensor) -> Tensor:
        if not tensor.has_values:
            return tensor
        return replace(tensor, values=self._encode(self._case.read_tensor(name, tensor), tensor))

    def _generate_inputs(self) -> dict[str, StoredValues]:
        """Generate and encode the inputs that have no values in the case. Output buffers (the role "out") need none."""
        inputs = self._case.record.tensors
        lacking = {name: tensor for name, tensor in inputs.items() if not tensor.has_values and tensor.role != "out"}
        check_buildable(lacking)
        return {name: self._encode(self._case.read_input(name), tensor) for name, tensor in lacking.items()}

    def _answers_in_double(self, reference: Reference) -> dict[str, SavedObservation]:
        """Return each call in double precision that judging may ask for, by the text of its nudge."""
        answers = {}
        for nudge in (None, *self._nudges()):
            try:
                answers[str(nudge)] = self._save(reference.run_in_double(nudge), nudge)
            except Unsupported:
                if nudge is None or not nudge.is_simulated:  # A reference may refuse one simulation, and run another.
                    break
        return answers

    def _nudges(self) -> list[InputNudge]:
        """Return each nudge that judging may ask for."""
        record = self._case.record
        # Of a large tensor, a case may store only the rows that the call touches.
        tensors = [tensor.cut_to_touched_rows for _, tensor in record.all_tensors]
        inputs = CallInputs(record.tensors, self._case.read_input)
        arithmetic = inputs.arithmetic(self._compute_dtype, self._autocast_dtype)
        nudges = (nudge for tensor in tensors for nudge in nudges_for(DTYPES[tensor.dtype], tensor.count, arithmetic))
        return list(dict.fromkeys(nudges))

    def _gradient_answers(self, reference: GradientReference, request: GradientRequest) -> dict[str, SavedGradients]:
        """Return, by key, each answer to one request that judging may ask for."""
        answers = {}
        changes: list[SmallChange] = [None]
        try:
            expected = reference.observe(request)
            answers[gradients_key(request)] = self._save_gradients(expected)
            changes += self._changes_worth_saving(request, expected)
        except NoBackwardPass as refusal:
            answers[gradients_key(request)] = SavedGradients(refusal=str(refusal))
        with suppress(NoBackwardPass):
            for change in changes:
                observed = reference.observe_in_double(request, change)
                answers[gradients_key_in_double(request, change)] = self._save_gradients(observed)
        return answers

    def _changes_worth_saving(self, request: GradientRequest, expected: ObservedGradients) -> list[SmallChange]:
        """Return the nudges and the jitters for a request. Each sort is left out if the gradients are too large."""
        tensors = self._case.record.tensors
        element_count = sum(tensors[name].cut_to_touched_rows.count for name in request.inputs)
        changes: list[SmallChange] = [*self._nudges()] if element_count <= _MOST_NUDGED_ELEMENTS else []
        if element_count <= _MOST_JITTERED_ELEMENTS:
            # Judging uses two sizes of step: a tiny one, and the eps of the least precise dtype in the call.
            for step in (TINY_STEP, coarsest_eps(request, tensors, self._compute_dtype or self._autocast_dtype)):
                # A line is three jitters in one direction.
                lines = jitter_lines(inputs_to_jitter(expected), step) if step >= TINY_STEP else []
                changes += [jitter for line in lines for jitter in line]
        return changes

    def _save_gradients(self, observed: ObservedGradients) -> SavedGradients:
        gradients = {name: self._save_output(gradient, None) for name, gradient in observed.gradients.items()}
        return SavedGradients(gradients, observed.outputs_with_graph, observed.changed)

    def _save(self, observation: ObservedCall, nudge: InputNudge | None = None) -> SavedObservation:
        def save_each(outputs: dict[str, ObservedValue]) -> dict[str, SavedOutput]:
            return {name: self._save_output(output, nudge) for name, output in outputs.items()}

        return SavedObservation(
            save_each(observation.returned_values),
            save_each(observation.changed_inputs),
            save_each(observation.stored_in_arguments),
        )

    def _save_output(self, output: ObservedValue, nudge: InputNudge | None) -> SavedOutput:
        tensor = None
        if output.description:
            tensor = Tensor(output.description.dtype, output.description.shape, rows=output.description.rows)
            if output.array is not None and (nudge is None or output.array.size <= _MOST_NUDGED_ELEMENTS):
                tensor = replace(tensor, values=self._encode(output.array, tensor))
        return SavedOutput(tensor, output.printed_form, output.why_no_values, output.is_python_number)

    def _encode(self, array: Array, tensor: Tensor) -> StoredValues:
        """Encode values in a form that can be read without ml_dtypes and xxhash."""
        # `isbuiltin` is 1 for NumPy's own dtypes, and 2 for those that ml_dtypes adds.
        is_numpys_own_dtype = numpy_dtype(tensor.dtype).isbuiltin == 1
        as_numbers = is_numpys_own_dtype and array.size <= _MOST_ELEMENTS_AS_NUMBERS
        stored = values.encode(array, tensor, "numbers" if as_numbers else "auto", self._files)
        return replace(stored, xxh3=None)  # A script could not check this hash.
