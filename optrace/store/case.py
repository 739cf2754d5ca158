"""The one `Case` that every format loads into."""

import sys
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any

from msgspec.structs import replace

from optrace.model.elements import Array
from optrace.model.errors import CaseError, Unsupported
from optrace.model.nodes import find_tagged, format_node
from optrace.model.record import Record, Tensor
from optrace.runtime import tensor_set as tensor_set  # registers its type, for the cases that hold one
from optrace.runtime.build import build_tensors
from optrace.runtime.generate import generate
from optrace.runtime.unflatten import ArgumentBuilder
from optrace.store import values
from optrace.store.case_file import case_id, head_digest, render_head, render_tail
from optrace.store.files import safe_name, write_atomically
from optrace.store.value_sources import FOLDER_VALUES, ValueSource


@dataclass(frozen=True, repr=False)
class Case:
    """One call of an op. `id` is a label: for optrace's own cases, the file's name."""

    record: Record
    path: Path
    id: str
    in_suite: bool = False  # A case of a JSON suite must run: it is an error if nothing implements it.
    source: ValueSource = FOLDER_VALUES

    @property
    def op(self) -> str:
        return self.record.op

    @property
    def status(self) -> str:
        """`ok`, `raised` or `unfinished`."""
        return self.record.status

    @property
    def signature(self) -> str:
        """Equal for calls that differ at most in their values."""
        bare = {name: replace(tensor, values=None) for name, tensor in self.record.tensors.items()}
        return head_digest(render_head(replace(self.record, tensors=bare)))

    def format_call(self) -> str:
        """Return the call much as Python would write it, with tensors by name: `scale(x, 2, how='far')`."""
        positional = [format_node(node) for node in self.record.args]
        keywords = [f"{name}={format_node(node)}" for name, node in self.record.kwargs.items()]
        return f"{self.op}({', '.join(positional + keywords)})"

    def arguments(self) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """Fresh `(args, kwargs)`, with the recorded strides, alignment and aliasing."""
        with self.errors_as_unreadable():
            unflatten = ArgumentBuilder(build_tensors(self.record.tensors, self.read_input), _calling_module())
            kwargs = {name: unflatten(node) for name, node in self.record.kwargs.items()}
            return tuple(unflatten(self.record.args)), kwargs

    def result(self) -> Any:
        """What the call returned. Raises `Unsupported` if that was not kept."""
        if self.record.outcome is None or self.status != "ok":
            raise Unsupported(f"{self} has no result: its call {'raised' if self.status == 'raised' else 'gave none'}")
        after = self.record.tensors | self.record.outputs
        tensors = {name: after[name] for name in find_tagged(self.record.outcome.result, "tensor")}
        with self.errors_as_unreadable():
            built = build_tensors(tensors, lambda name: self.read_tensor(name, tensors[name]))
            return ArgumentBuilder(built, _calling_module())(self.record.outcome.result)

    def read_input(self, name: str) -> Array:
        """Return the memory of an input tensor before the call. If the source has none, it is generated."""
        memory = self.source.read(self.path, name, self.record.tensors[name])
        return generate(self.record, name) if memory is None else memory

    def read_tensor(self, name: str, tensor: Tensor) -> Array:
        """Return the memory of an input or an output. Raises `Unsupported` if its values were not kept."""
        memory = self.source.read(self.path, name, tensor)
        if memory is None:
            raise Unsupported(f"the values of {name} were not kept: {tensor.encoded.omitted}")
        return memory

    def save(self, root: Path, encoding: values.Encoding = "auto") -> "Case":
        """Write a copy, with copies of its value files, to `root/<op>/`."""
        files: values.ValueFiles = {}

        def recode(name: str, tensor: Tensor) -> Tensor:
            if not tensor.has_values:
                return tensor
            return replace(tensor, values=values.encode(self.read_tensor(name, tensor), tensor, encoding, files))

        record, folder = map_tensors(self.record, recode), root / safe_name(self.op)
        for name, data in files.items():
            if not (folder / name).exists():
                write_atomically(str(folder / name), data)
        head, tail = render_head(record), render_tail(record.outcome)
        path = folder / f"{case_id(self.op, head_digest(head), tail)}.json"
        write_atomically(str(path), head + tail)
        return Case(record, path, path.stem)

    def errors_as_unreadable(self) -> AbstractContextManager[None]:
        """For code that acts on what the case says: if that makes no sense, the file is at fault."""
        return _Blame(self.path)

    def __str__(self) -> str:
        return self.id

    def __repr__(self) -> str:
        return f"<Case {self.id}>"


@dataclass(slots=True)
class _Blame:
    path: Path

    def __enter__(self) -> None:
        pass

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        if isinstance(error, (MemoryError, OSError)):
            raise Unsupported(f"there is not enough memory for the case's tensors: {error}") from error
        if isinstance(error, (ArithmeticError, AttributeError, LookupError, RuntimeError, TypeError, ValueError)):
            raise CaseError(f"{self.path}: cannot build what the case describes: {error}") from error


def map_tensors(record: Record, change: Callable[[str, Tensor], Tensor]) -> Record:
    """The record with `change` applied to each input and output."""

    def each(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        return {name: change(name, tensor) for name, tensor in tensors.items()}

    outcome = record.outcome
    outcome = outcome and replace(outcome, tensors=each(outcome.tensors), changed=each(outcome.changed))
    return replace(record, tensors=each(record.tensors), outcome=outcome)


def _calling_module() -> list[ModuleType]:
    """The module that called `arguments` or `result`: it is the user's, so its classes can be rebuilt."""
    module = sys.modules.get(sys._getframe(2).f_globals.get("__name__", ""))
    return [module] if module else []
