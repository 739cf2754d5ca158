"""Calling an implementation once, on fresh and guarded arguments."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import cached_property
from traceback import extract_tb, format_exception_only
from typing import Any

import numpy as np
from msgspec.structs import replace

from optrace.model.elements import Array, pack, resolve
from optrace.model.errors import OptraceError, Unsupported
from optrace.model.nodes import tagged
from optrace.model.protocols import Function
from optrace.model.record import Tensor
from optrace.replay import flat, observed
from optrace.replay.implementation import Implementation
from optrace.replay.observed import Observed, Output
from optrace.replay.poison import GUARD_BYTES, Guard, poison, poisoned_allocations
from optrace.replay.retarget import placed
from optrace.runtime import adapters, stack
from optrace.runtime.adapters import describe
from optrace.runtime.build import check_buildable, fill, restored_state, upload
from optrace.runtime.holdings import Holdings, containers_of
from optrace.runtime.memory import Block, groups
from optrace.runtime.unflatten import Unflatten
from optrace.store.case import Case
from optrace.store.files import digest


class Raised(OptraceError):
    """The user's function raised. The message says what, and where."""


class Invocation:
    """A case's arguments, built for one implementation. Use each for one call."""

    def __init__(self, case: Case, implementation: Implementation, device: str | None = None) -> None:
        self._case, self._implementation, self._device = case, implementation, device
        record = case.record
        named = flat.named_outputs(record, implementation.parameters) if record.flat else []
        self._buffers = self._output_buffers(self._result_names if implementation.takes_outputs(record) else named)
        self._recorded = record.tensors | self._buffers
        self.tensors = placed(self._recorded, implementation.framework, implementation.likely_framework, device)
        self._guards: list[tuple[Guard, Block, Any]] = []
        self._digests: dict[str, str] = {}
        self.live: dict[str, Any] = {}
        with case.blamed():
            check_buildable(self.tensors)
            for group in groups(self.tensors):
                self._build(Block(group, GUARD_BYTES))
            unflatten = Unflatten(self.live, implementation.modules, implementation.framework, device)
            passed = [unflatten(node) for _, node in record.passed]
            self.args, self.kwargs = implementation.bind(record, passed, unflatten)
        self._holdings = Holdings(containers_of(record), passed)
        if implementation.takes_outputs(record):
            self.kwargs["outputs"] = [self.live[name] for name in self._result_names]

    @cached_property
    def _result_names(self) -> list[str]:
        outcome = self._case.record.outcome
        if outcome is None or self._case.status != "ok":
            raise Unsupported("the implementation takes outputs=, and the case does not describe its outputs")
        return tagged(outcome.result, "tensor")

    def _output_buffers(self, results: list[str]) -> dict[str, Tensor]:
        outputs, inputs = self._case.record.outputs, self._case.record.tensors
        names = (name for name in results if name not in inputs)
        return {
            name: replace(outputs[name], role="out", group=None, offset=0, traits=(), values=None) for name in names
        }

    def _build(self, block: Block) -> None:
        guard = Guard(block, len(self._guards))
        fill(block, self._initial)
        self._digests |= {name: digest(pack(block.view(name), t)) for name, t in block.tensors.items()}
        storage, views = upload(block)
        self._guards.append((guard, block, storage))
        self.live |= views

    def _initial(self, name: str) -> Array:
        tensor, recorded = self.tensors[name], self._recorded[name]
        if tensor.role == "out":
            return poison(tensor)
        memory = self._case.input(name)
        return memory if tensor.traits == recorded.traits else resolve(memory, recorded)

    @cached_property
    def frameworks(self) -> set[str]:
        used = {tensor.framework for tensor in self.tensors.values() if tensor.framework}
        recorded = (tensor.framework for _, tensor in self._case.record.all_tensors if tensor.framework)
        return used or {self._implementation.framework or next(recorded, self._implementation.likely_framework)}

    @contextmanager
    def running(self) -> Iterator[None]:
        """The surroundings of the recorded call, with capture off. What the function raises becomes `Raised`."""
        with self._case.blamed():
            state = restored_state(self._case.record, self.frameworks)
        try:
            with state, stack.scoped(None):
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
            if result is None and "outputs" in self.kwargs and self._buffers:
                result = self.kwargs["outputs"]
            changed = dict(self._changed(copy))
            if self._case.record.flat:
                buffers = {name: self.live[name] for name in self._buffers}
                result = flat.results(self._case.record, result, buffers, [self.live[name] for name in changed])
                changed = {name: after for name, after in changed.items() if not flat.holds(self.live[name], result)}
            leaves = observed.of_value(result, self.live.values(), copy)
            stored = {path: observed.of_tensor(live, copy) for path, live in self._holdings.stored().items()}
            was_poisoned = any(tensor.role == "out" for tensor in self.tensors.values())
            return Observed(leaves, changed, self._breach(), was_poisoned, stored)

    def _poison_devices(self, outputs: Iterable[Tensor]) -> None:
        """A device's allocator hands back what was freed last, so free some poison of each output's size."""
        for framework, device in {(t.framework, t.device) for t in self.tensors.values() if t.device != "cpu"}:
            [adapters.load(framework).upload(np.full(t.nbytes, 0xFF, np.uint8), device, False) for t in outputs]

    def _changed(self, copy: bool) -> Iterator[tuple[str, Output]]:
        for name in self._case.record.tensors:
            tensor, after = self.tensors[name], observed.of_tensor(self.live[name], False)
            if tensor.role == "scratch" or after.array is None or after.tensor is None:
                continue
            same_shape = after.tensor.shape == tensor.shape
            if (
                tensor.role == "out"
                or not same_shape
                or digest(pack(resolve(after.array, after.tensor), tensor)) != self._digests[name]
            ):
                yield name, Output(after.tensor, after.array.copy("K") if copy else after.array, declared=tensor)

    def _breach(self) -> str | None:
        for guard, block, storage in self._guards:
            # A tensor that the call resized may rightly have grown into its guard band.
            if all(describe(self.live[name]).shape == tensor.shape for name, tensor in block.tensors.items()):
                memory = observed.of_tensor(storage, False).array
                if memory is not None and (breach := guard.breach(memory)):
                    return breach
        return None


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
