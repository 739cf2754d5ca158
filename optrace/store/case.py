"""`Case`: one call of an op, in the form that every file format loads into.

The content of a case's file is a `Record`, in which each `Tensor` is only a description. The file's text has a *head*,
which is everything that is known before the call runs, and a *tail*, which says how the call ended. Large tensors have
their bytes in *value files* beside the case's file. A *node* is an argument or a result in the file's JSON form.
"""

import sys
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from dataclasses import replace as replace_attributes
from pathlib import Path
from types import ModuleType, TracebackType
from typing import Any, final

from msgspec.structs import replace

from optrace.model.elements import Array
from optrace.model.errors import CaseError, Unsupported
from optrace.model.nodes import find_tagged, format_node
from optrace.model.record import Record, Rows, Tensor
from optrace.runtime import tensor_set as tensor_set  # This import registers a type of argument that cases may have.
from optrace.runtime.build import build_tensors
from optrace.runtime.generate import generate
from optrace.runtime.rows.guessing import guess_rows, lacks_row_indices
from optrace.runtime.unflatten import ArgumentBuilder
from optrace.store import values
from optrace.store.case_file import case_id, head_digest, parse_record, read_text, render_case, render_head, render_tail
from optrace.store.files import safe_name, write_atomically
from optrace.store.value_sources import FOLDER_VALUES, ValueSource


@final
@dataclass(frozen=True, repr=False)
class Case:
    """One call of an op: its arguments and, if the call ended, its outcome."""

    record: Record  # the content of the case's file
    path: Path
    id: str  # only a label: in optrace's own format, the file's name without its suffix
    # Whether the case comes from a suite: a JSON file that lists many cases. If so, it must have a kernel.
    in_suite: bool = False
    source: ValueSource = FOLDER_VALUES  # where the values of its tensors are read from

    @property
    def op(self) -> str:
        return self.record.op

    @property
    def status(self) -> str:
        """How the recorded call ended: `ok`, `raised` or `unfinished`."""
        return self.record.status

    @property
    def signature(self) -> str:
        """A digest that is the same for calls which differ at most in the values of their tensors."""
        without_values = {name: _without_values(tensor) for name, tensor in self.record.tensors.items()}
        return head_digest(render_head(replace(self.record, tensors=without_values)))

    def format_call(self) -> str:
        """Return the call much as Python would write it, with tensors by name: `scale(x, 2, how='far')`."""
        positional = [format_node(node) for node in self.record.args]
        keywords = [f"{name}={format_node(node)}" for name, node in self.record.kwargs.items()]
        return f"{self.op}({', '.join(positional + keywords)})"

    def arguments(self) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """Build and return new `(args, kwargs)`, with the recorded strides, alignment and aliasing."""
        case = self.with_guessed_rows()
        with self.errors_as_unreadable():
            tensors = build_tensors(case.record.tensors, case.read_input)
            node_to_value = ArgumentBuilder(tensors, _trusted_modules())
            kwargs = {name: node_to_value(node) for name, node in self.record.kwargs.items()}
            return tuple(node_to_value(self.record.args)), kwargs

    def result(self) -> Any:
        """Build and return what the call returned. Raises `Unsupported` if the result was not recorded."""
        outcome = self.record.outcome
        if outcome is None or self.status != "ok":
            raise Unsupported(f"{self} has no result: its call {'raised' if self.status == 'raised' else 'gave none'}")
        tensors_after_call = self.record.tensors | self.record.outputs
        # The result refers to each of its tensors by a node `{"tensor": name}`.
        returned_names = find_tagged(outcome.result, "tensor")
        returned = {name: tensors_after_call[name] for name in returned_names}
        with self.errors_as_unreadable():
            tensors = build_tensors(returned, lambda name: self.read_tensor(name, returned[name]))
            node_to_value = ArgumentBuilder(tensors, _trusted_modules())
            return node_to_value(outcome.result)

    def with_guessed_rows(self) -> "Case":
        """Return the case with a guess of the rows that the call touches, if the case does not list them.

        A user can declare with `Arg(rows=...)` that a call touches only some rows of a large input, such as a paged KV
        cache. Only such inputs need a guess.
        """
        if not lacks_row_indices(self.record):
            return self
        with self.errors_as_unreadable():
            return replace_attributes(self, record=guess_rows(self.record, self.read_input))

    def read_input(self, name: str) -> Array:
        """Return the elements of an input tensor before the call. If they were not recorded, generate random ones.

        If the case lists the rows of the tensor that the call touches, only those rows are returned.
        """
        elements = self.source.read(self.path, name, self.record.tensors[name])
        return generate(self.record, name) if elements is None else elements

    def read_tensor(self, name: str, tensor: Tensor) -> Array:
        """Return the elements of an input or an output. Raises `Unsupported` if they were not recorded.

        PyTorch can flag a tensor as conjugated or negated without changing its memory. Such flags are not applied.
        """
        elements = self.source.read(self.path, name, tensor)
        if elements is None:
            raise Unsupported(f"the values of {name} were not kept: {tensor.stored_values.omitted}")
        return elements

    def save(self, root: Path, encoding: values.Encoding = "auto") -> "Case":
        """Write a copy of the case, and of its value files, to `root/<op>/`. Return the copy.

        `encoding` says whether values are written as numbers, as hex or in value files. "auto" chooses by size.
        """
        record, value_files = self.encode_values(encoding)
        return _write_case(record, value_files, root / safe_name(self.op))

    def encode_values(self, encoding: values.Encoding) -> tuple[Record, values.ValueFiles]:
        """Return the record with all its values in this encoding, and the content of the value files that it names."""
        value_files: values.ValueFiles = {}

        def encode_again(name: str, tensor: Tensor) -> Tensor:
            if not tensor.has_values:
                return tensor
            elements = self.read_tensor(name, tensor)
            return replace(tensor, values=values.encode(elements, tensor, encoding, value_files))

        return map_tensors(self.record, encode_again), value_files

    def errors_as_unreadable(self) -> AbstractContextManager[None]:
        """Return a context manager that blames errors on the case's file. Use it while building the case's values.

        Running out of memory becomes `Unsupported`. Other common exceptions become a `CaseError` that names the file.
        """
        return _ErrorsAsUnreadable(self.path)

    def __str__(self) -> str:
        return self.id

    def __repr__(self) -> str:
        return f"<Case {self.id}>"


@dataclass(slots=True)
class _ErrorsAsUnreadable:
    """What `Case.errors_as_unreadable` returns. It is used for every case, and is quicker than `@contextmanager`."""

    path: Path

    def __enter__(self) -> None:
        pass

    def __exit__(self, error_type: object, error: BaseException | None, traceback: TracebackType | None) -> None:
        if isinstance(error, (MemoryError, OSError)):
            raise Unsupported(f"there is not enough memory for the case's tensors: {error}") from error
        if isinstance(error, (ArithmeticError, AttributeError, LookupError, RuntimeError, TypeError, ValueError)):
            raise CaseError(f"{self.path}: cannot build what the case describes: {error}") from error


def map_tensors(record: Record, change: Callable[[str, Tensor], Tensor]) -> Record:
    """Return a copy of the record in which each input and output is replaced by `change(name, tensor)`."""

    def change_all(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        return {name: change(name, tensor) for name, tensor in tensors.items()}

    outcome = record.outcome
    if outcome is not None:
        outcome = replace(outcome, tensors=change_all(outcome.tensors), changed=change_all(outcome.changed))
    return replace(record, tensors=change_all(record.tensors), outcome=outcome)


def _without_values(tensor: Tensor) -> Tensor:
    """Return the description without its values, and without the indices of the rows that the call touches."""
    return replace(tensor, values=None, rows=None if tensor.rows is None else Rows())


def is_readable_case(path: Path) -> bool:
    """Return whether there is a valid case at `path`, and not a truncated file or a Git LFS pointer, for example."""
    try:
        return parse_record(read_text(path), path) is not None
    except CaseError:
        return False


def _write_case(record: Record, value_files: values.ValueFiles, op_folder: Path) -> Case:
    """Write the value files, and then the case's file, which is named after its content.

    A readable file with that name is not overwritten, since the user may have edited it.
    """
    for name, data in value_files.items():
        write_atomically(str(op_folder / name), data)
    head = render_head(record)
    tail = render_tail(record.outcome)
    path = op_folder / f"{case_id(record.op, head_digest(head), tail)}.json"
    if not is_readable_case(path):
        write_atomically(str(path), render_case(record))
    return Case(record, path, id=path.stem)


def _trusted_modules() -> list[ModuleType]:
    """Return the modules in which the classes that a case names may be looked up.

    A case may come from a stranger, so only the module that called `Case.arguments` or `Case.result` is trusted.
    """
    caller = sys._getframe(2)
    module = sys.modules.get(caller.f_globals.get("__name__", ""))
    return [module] if module else []
