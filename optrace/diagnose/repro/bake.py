"""Working out, in a worker process, all that a script cannot: generated inputs, and the reference's answers."""

from contextlib import suppress
from dataclasses import dataclass, field

from msgspec.structs import replace

from optrace.diagnose.repro.expected import Answer, Expected, Leaf
from optrace.metrics.default import cancellation
from optrace.metrics.default.scale import LONG_LINE
from optrace.model.dtypes import numpy_dtype
from optrace.model.elements import Array
from optrace.model.errors import CaseError, Unsupported, UsageError
from optrace.model.record import Record, Tensor, Values
from optrace.replay.binding.implementation import Implementation
from optrace.replay.calling.placement import Widened
from optrace.replay.checking.observation import Observed, Output
from optrace.replay.checking.verdict import Verdict
from optrace.replay.executor import Executor
from optrace.replay.plan import Plan
from optrace.replay.trial import Trial
from optrace.replay.workers.pool import Pool
from optrace.runtime.build import check_buildable
from optrace.store import values
from optrace.store.case import Case, map_tensors

_READABLE_ELEMENTS = 256


@dataclass(repr=False)
class Baked(Verdict):
    """A case and what is expected of it, with the value files that both name."""

    record: Record = field(kw_only=True)
    expected: Expected = field(kw_only=True)
    files: dict[str, bytes] = field(kw_only=True)
    frameworks: set[str] = field(kw_only=True)


def bake(case: Case, plan: Plan) -> Baked:
    if case.status != "ok":  # a recorded exception would excuse the kernel's
        case = Case(replace(case.record, outcome=None), case.path, case.id)
    with Pool(plan, executor=_Baker) as pool:
        baked = pool.verdict(case)
    if not isinstance(baked, Baked) and not (plan.impl or plan.ref):  # the built-in op may be what fails
        with Pool(plan, executor=_BakerWithoutReference) as pool:
            baked = pool.verdict(case)
    if not isinstance(baked, Baked):
        raise UsageError(f"cannot write a script for {case}: {baked.reason}")
    return baked


class _Baker(Executor):
    def verdict(self, case: Case) -> Verdict:
        try:
            return _Packer(self.trial(case)).baked()
        except (Unsupported, CaseError) as error:
            return Verdict("skipped", str(error))


class _BakerWithoutReference(_Baker):
    def reference(self, case: Case) -> Implementation | None:
        return None


class _Packer:
    def __init__(self, trial: Trial) -> None:
        self._trial, self._case = trial, trial.case
        self._files: values.ValueFiles = {}

    def baked(self) -> Baked:
        implementation = self._trial.implementation
        with self._case.errors_as_unreadable():
            record, generated = map_tensors(self._case.record, self._recoded), self._generated()
        named = {tensor.framework for _, tensor in record.all_tensors} | {implementation.framework}
        frameworks = {"numpy", implementation.likely_framework, *filter(None, named)}
        expected = self._expected(generated)
        files = {name: bytes(data) for name, data in self._files.items()}
        return Baked("ran", record=record, expected=expected, files=files, frameworks=frameworks)

    def _recoded(self, name: str, tensor: Tensor) -> Tensor:
        if not tensor.has_values:
            return tensor
        if self._trial.reference and tensor is not self._case.record.tensors.get(name):
            return replace(tensor, values=None)  # the reference's answer takes the recorded one's place
        return replace(tensor, values=self._encoded(self._case.read_tensor(name, tensor), tensor))

    def _generated(self) -> dict[str, Values]:
        wanted = {name: t for name, t in self._case.record.tensors.items() if not t.has_values and t.role != "out"}
        check_buildable(wanted)
        return {name: self._encoded(self._case.read_input(name), tensor) for name, tensor in wanted.items()}

    def _expected(self, generated: dict[str, Values]) -> Expected:
        if self._trial.reference is None:
            return Expected(generated)
        answer = self._trial.run_reference(self._case)
        # Only a result of a few elements is ever judged with the help of nudges.
        has_few = any(
            o.array is not None and o.array.size < LONG_LINE for table in _tables(answer) for o in table.values()
        )
        nudges, precise = (None, *cancellation.NUDGES * has_few) * Widened.helps(self._case.record), {}
        for nudge in nudges:
            with suppress(Unsupported):
                precise[str(nudge)] = self._answer(self._trial.run_reference(Widened(self._case, nudge)), bool(nudge))
        return Expected(generated, self._answer(answer), precise, self._trial.reference.is_builtin)

    def _answer(self, observed: Observed, only_few: bool = False) -> Answer:
        return Answer(*({name: self._leaf(o, only_few) for name, o in table.items()} for table in _tables(observed)))

    def _leaf(self, output: Output, only_few: bool) -> Leaf:
        tensor = output.tensor and Tensor(output.tensor.dtype, output.tensor.shape)
        if tensor and output.array is not None and not (only_few and tensor.count >= LONG_LINE):
            tensor = replace(tensor, values=self._encoded(output.array, tensor))
        return Leaf(tensor, output.plain, output.missing, output.is_python_number)

    def _encoded(self, array: Array, tensor: Tensor) -> Values:
        """In a form that takes neither ml_dtypes nor xxhash to read."""
        is_readable = tensor.count <= _READABLE_ELEMENTS and numpy_dtype(tensor.dtype).isbuiltin == 1
        return replace(values.encode(array, tensor, "numbers" if is_readable else "auto", self._files), xxh3=None)


def _tables(observed: Observed) -> tuple[dict[str, Output], ...]:
    return observed.result, observed.changed, observed.stored
