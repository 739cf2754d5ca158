"""Calling an implementation once, on fresh and guarded arguments."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import cached_property
from traceback import extract_tb, format_exception_only
from typing import Any

import numpy as np
from msgspec.structs import replace

from optrace.model.elements import Array, resolve_conj_neg
from optrace.model.errors import OptraceError, Unsupported
from optrace.model.nodes import find_tagged
from optrace.model.protocols import Function
from optrace.model.record import Tensor
from optrace.replay.binding import flat
from optrace.replay.binding.implementation import Implementation
from optrace.replay.calling.buffer import Buffer
from optrace.replay.calling.placement import placed
from optrace.replay.calling.poison import poison, poisoned_allocations
from optrace.replay.checking import observation
from optrace.replay.checking.observation import Observed, Output
from optrace.runtime import adapters, stack
from optrace.runtime.build import check_buildable, restored_state
from optrace.runtime.memory import storage_groups
from optrace.runtime.stored_tensors import StoredTensors, container_arguments
from optrace.runtime.unflatten import ArgumentBuilder
from optrace.store.case import Case


class Raised(OptraceError):
    """The user's function raised. The message says what, and where."""


class Invocation:
    """A case's arguments, built for one implementation. Use each for one call."""

    def __init__(self, case: Case, implementation: Implementation, device: str | None = None) -> None:
        self._case, self._implementation, self._device = case, implementation, device
        record = case.record
        named = flat.named_outputs(record, implementation.parameters) if record.flat else []
        takes_outputs = implementation.takes_outputs(record)
        self._outputs = self._output_tensors(self._result_names if takes_outputs else named)
        self._recorded = record.tensors | self._outputs
        self.tensors = placed(self._recorded, implementation.framework, implementation.likely_framework, device)
        self.frameworks = {t.framework for t in self.tensors.values() if t.framework} or {self._framework_of_outputs()}
        with case.errors_as_unreadable():
            check_buildable(self.tensors)
            self._buffers = [Buffer(group, self._initial, i) for i, group in enumerate(storage_groups(self.tensors))]
            self.live = {name: live for buffer in self._buffers for name, live in buffer.live.items()}
            unflatten = ArgumentBuilder(self.live, implementation.modules, implementation.framework, device)
            nodes = record.named_arguments
            passed = [unflatten(node) for _, node in nodes]
            self.args, self.kwargs = implementation.bind(record, passed, unflatten)
        self._holdings = StoredTensors(containers, passed) if (containers := container_arguments(nodes)) else None
        if takes_outputs:
            self.kwargs["outputs"] = [self.live[name] for name in self._result_names]

    @cached_property
    def _result_names(self) -> list[str]:
        outcome = self._case.record.outcome
        if outcome is None or self._case.status != "ok":
            raise Unsupported("the implementation takes outputs=, and the case does not describe its outputs")
        return find_tagged(outcome.result, "tensor")

    def _output_tensors(self, results: list[str]) -> dict[str, Tensor]:
        outputs, inputs = self._case.record.outputs, self._case.record.tensors
        names = (name for name in results if name not in inputs)
        return {
            name: replace(outputs[name], role="out", group=None, offset=0, traits=(), values=None) for name in names
        }

    def _initial(self, name: str) -> Array:
        tensor, recorded = self.tensors[name], self._recorded[name]
        if tensor.role == "out":
            return poison(tensor)
        memory = self._case.read_input(name)
        return memory if tensor.traits == recorded.traits else resolve_conj_neg(memory, recorded)

    def _framework_of_outputs(self) -> str:
        recorded = (tensor.framework for tensor in self._case.record.outputs.values() if tensor.framework)
        return self._implementation.framework or next(recorded, self._implementation.likely_framework)

    @contextmanager
    def running(self) -> Iterator[None]:
        """The surroundings of the recorded call, with capture off. What the function raises becomes `Raised`."""
        with self._case.errors_as_unreadable():
            state = restored_state(self._case.record, self.frameworks)
        try:
            with state, stack.paused():
                yield
        except Unsupported:
            raise
        except (Exception, SystemExit) as error:  # the user's kernel may raise anything
            raise Raised(_explain(error)) from error

    def observe(self, function: Function | None = None, copy: bool = False) -> Observed:
        """Call the function. With `copy`, what is observed shares no memory that a later call could write."""
        outputs = self._case.record.outputs.values()
        self._poison_devices(outputs)
        with self.running():
            with poisoned_allocations(tensor.nbytes for tensor in outputs):
                result = _finished((function or self._implementation.function)(*self.args, **self.kwargs))
            if result is None and "outputs" in self.kwargs and self._outputs:
                result = self.kwargs["outputs"]
            was_poisoned = any(tensor.role == "out" for tensor in self.tensors.values())
            touched = [buffer for buffer in self._buffers if was_poisoned or not buffer.is_as_built()]
            changed = self._changed(touched, copy)
            if self._case.record.flat:
                buffers = {name: self.live[name] for name in self._outputs}
                result = flat.results(self._case.record, result, buffers, [self.live[name] for name in changed])
                changed = {name: after for name, after in changed.items() if not flat.holds(self.live[name], result)}
            leaves = observation.of_value(result, self.live.values(), copy)
            kept = self._holdings.stored() if self._holdings else {}
            stored = {path: observation.of_tensor(live, copy) for path, live in kept.items()}
            breach = next(filter(None, map(Buffer.breach, touched)), None)
            return Observed(leaves, changed, breach, was_poisoned, stored)

    def _changed(self, touched: list[Buffer], copy: bool) -> dict[str, Output]:
        found = {name: output for buffer in touched for name, output in buffer.changed().items()}
        changed = {name: found[name] for name in self._case.record.tensors if name in found}
        for output in changed.values() if copy else ():
            output.array = None if output.array is None else output.array.copy("K")
        return changed

    def _poison_devices(self, outputs: Iterable[Tensor]) -> None:
        """A device's allocator hands back what was freed last, so free some poison of each output's size."""
        for framework, device in {(t.framework, t.device) for t in self.tensors.values() if t.device != "cpu"}:
            [adapters.load(framework).upload(np.full(t.nbytes, 0xFF, np.uint8), device, False) for t in outputs]


def _finished(result: Any) -> Any:
    """The awaited result of an `async def` op."""
    if not hasattr(type(result), "cr_frame"):
        return result
    import asyncio

    return asyncio.run(result)


def _explain(error: BaseException) -> str:
    message = "".join(format_exception_only(error)).strip()
    frames = extract_tb(error.__traceback__)[2:]
    return f"{message[:1000]} ({frames[-1].filename}:{frames[-1].lineno})" if frames else message[:1000]
