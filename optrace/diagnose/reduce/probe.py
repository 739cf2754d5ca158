"""What a worker process does for a reduction: it asks the reference first, and then the kernel."""

import dataclasses
import os
import resource
import signal
from collections.abc import Callable, Container
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Literal, TypeAlias

import numpy as np
from msgspec.structs import replace

from optrace.model.dtypes import numpy_dtype
from optrace.model.elements import Array, unpack
from optrace.model.errors import CaseError, Unsupported
from optrace.model.inline import with_inline_values
from optrace.model.record import Node, Outcome, Record, Tensor
from optrace.replay.binding import flat
from optrace.replay.binding.implementation import Implementation
from optrace.replay.checking import observation
from optrace.replay.checking.matching import Mismatch, match_results
from optrace.replay.checking.observation import Observed, Output
from optrace.replay.checking.verdict import Verdict
from optrace.replay.executor import Executor
from optrace.replay.plan import Plan
from optrace.replay.trial import Stage, Trial
from optrace.runtime.flatten import ArgumentWalk, to_node
from optrace.store.case import Case

# "accepts" and "expects" run only the reference; "expects" also brings back its values.
Question: TypeAlias = Literal["accepts", "expects", "fails"]


@dataclass(frozen=True, repr=False)
class Probe(Case):
    """A case with a question about it. `data` stands in for value files."""

    data: dict[str, Array] = field(default_factory=dict)
    question: Question = "fails"
    uses_reference: bool = True
    patience: float | None = None  # seconds for the kernel, in place of the plan's timeout

    def read_input(self, name: str) -> Array:
        tensor = self.record.tensors[name]
        return self.read_tensor(name, tensor) if tensor.has_values else super().read_input(name)

    def read_tensor(self, name: str, tensor: Tensor) -> Array:
        if tensor.encoded.file in self.data:
            return unpack(self.data[name], tensor, tensor.encoded.order)
        return super().read_tensor(name, tensor)


@dataclass(repr=False)
class Acceptance(Verdict):
    """The reference, if there is one, took the input."""

    record: Record | None = None  # with what its framework knows, and the outcome that is expected of it
    has_reference: bool = False
    needs_outputs: bool = False  # nothing can tell the outputs' shapes unless the case declares them
    resized: frozenset[str] = frozenset()  # inputs that the reference gave another shape


class Prober(Executor):
    _probe: Probe

    def __init__(self, plan: Plan, enter: Callable[[Stage], None]) -> None:
        def enter_impatiently(stage: Stage) -> None:
            enter(stage)
            if stage is Stage.RUNNING and self._probe.patience:
                signal.setitimer(signal.ITIMER_REAL, self._probe.patience)

        super().__init__(plan, enter_impatiently)
        # Hundreds of calls are made to fail, and what they leave behind is of no use to anyone.
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        for descriptor in (1, 2):
            os.dup2(os.open(os.devnull, os.O_WRONLY), descriptor)

    def reference(self, case: Case) -> Implementation | None:
        return super().reference(case) if self._probe.uses_reference else None

    def verdict(self, case: Case) -> Verdict:
        assert isinstance(case, Probe)
        self._probe = case
        try:
            acceptance = _acceptance(self.trial(case), with_values=case.question == "expects")
        except (Unsupported, CaseError) as error:
            return Verdict("skipped", str(error))
        if case.question != "fails":
            return acceptance
        assert acceptance.record
        return super().verdict(dataclasses.replace(case, record=acceptance.record))


def _acceptance(trial: Trial, with_values: bool) -> Acceptance:
    case, record = trial.case, trial.case.record
    first = trial.reference or trial.implementation
    needs_outputs = first.takes_outputs(record) or bool(flat.named_outputs(record, first.parameters))
    if trial.reference is None:
        record = record if needs_outputs else replace(record, outcome=None)
        return Acceptance("ran", record=record, needs_outputs=needs_outputs)
    expected = trial.run_reference(case)
    shapes = {name: after.tensor and after.tensor.shape for name, after in expected.changed.items()}
    resized = frozenset(name for name, shape in shapes.items() if shape != record.tensors[name].shape)
    record = replace(record, outcome=_outcome(case, expected, with_values))
    return Acceptance("ran", record=record, has_reference=True, needs_outputs=needs_outputs, resized=resized)


def _outcome(case: Case, expected: Observed, with_values: bool) -> Outcome:
    """The reference's shapes, under the names and dtypes that the case declares: a reference may return wider ones."""
    declared, leaves, tensors = _declared(case, expected), dict[str, Node](), dict[str, Tensor]()
    for path, output in expected.result.items():
        if output.tensor and not output.is_python_number:
            name, like = (declared or {}).get(id(output), (path, output.tensor))
            name = _unused(name, case.record.tensors | tensors)
            leaves[path], tensors[name] = {"tensor": name}, _described(output, like, with_values)
        else:
            leaves[path] = _plain(output)
    changed = {name: _described(o, case.record.tensors[name], with_values) for name, o in expected.changed.items()}
    # With no dtypes to hold the kernel to, the outcome only says which sizes of fresh memory to poison.
    return Outcome(_tree(leaves), tensors, changed, unfinished=declared is None)


def _declared(case: Case, expected: Observed) -> dict[int, tuple[str, Tensor]] | None:
    """What the case says of each of the reference's outputs, by that output's id. None if they do not pair up."""
    if case.record.outcome and case.status == "ok":
        named = {id(tensor): (name, tensor) for name, tensor in case.record.all_tensors}
        with suppress(Mismatch):
            matches = match_results(expected, observation.of_recording(case, False))
            return {id(m.actual): named[id(m.expected.tensor)] for m in matches if id(m.expected.tensor) in named}
    return None


def _described(output: Output, like: Tensor, with_values: bool) -> Tensor:
    assert output.tensor
    tensor = Tensor(like.dtype, output.tensor.shape, device=like.device, framework=like.framework)
    tensor = replace(tensor, criteria=like.criteria, role=like.role)
    if not with_values or output.array is None:
        return tensor
    with np.errstate(all="ignore"):
        return with_inline_values(tensor, output.array.astype(numpy_dtype(tensor.dtype)))


def _unused(name: str, taken: Container[str]) -> str:
    return _unused(f"{name}_", taken) if name in taken else name


def _plain(output: Output) -> Node:
    if output.array is not None:
        return to_node(ArgumentWalk().keys([output.array.item()])[0])
    return None if output.plain == "None" else {"omitted": "value"}


def _tree(leaves: dict[str, Node]) -> Node:
    """A result with these leaves. Those with names are paired by them, and all others by position."""
    if leaves.keys() <= {"result"}:
        return leaves.get("result")
    if all(path.startswith("result.") for path in leaves):
        return {"dict": {path.removeprefix("result."): leaf for path, leaf in leaves.items()}}
    return {"tuple": list(leaves.values())}
