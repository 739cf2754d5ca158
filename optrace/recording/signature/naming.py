"""Giving a call's tensors the names that they have in its case file, and adding what else the case says about them.

The result is reused for all calls with the same op, shapes, dtypes and other arguments.

A *path* says where a tensor is among the arguments or in the result, as in `batch.ids` or `result[1]`. One tensor can
occur at several paths. A `Tensor` is the description of a tensor, and its *group* is the name of the tensor whose
memory it shares.

A *hint* is an `Arg` that the user gave to `@optrace.op`. It can give a tensor's *role*: the op writes an "out", reads
and writes an "inout", and leaves nothing that matters in a "scratch". It can also name the only *rows* of the tensor
that a call touches, such as some pages of a KV cache.
"""

from collections.abc import Sequence
from typing import Any

from msgspec.structs import replace

from optrace.model.descriptor import Quantisation
from optrace.model.distributions import Distribution, Gaussian, Uniform
from optrace.model.dtypes import DTYPES
from optrace.model.op import Arg, Hints, Op
from optrace.model.record import JsonNode, Rows, Tensor
from optrace.recording import notices
from optrace.recording.signature.aliasing import Aliasing
from optrace.runtime.flatten import CacheKey, is_tensor_key
from optrace.runtime.key_to_json import to_node
from optrace.runtime.tensor_set import BUFFER_SUFFIX

_NO_HINT = Arg()
_FLOAT_DTYPES = frozenset(name for name, dtype in DTYPES.items() if dtype.is_float_or_complex)
_WRITING_ROLES = ("out", "inout", "scratch")


class TensorNamer:
    """Names a call's tensors after their paths. A tensor that occurs twice keeps its first name.

    `descriptions` has an item for each occurrence of a tensor, in order. `aliasing` has a link for each occurrence that
    shares memory with another. A link gives the index of that other occurrence (`target`) and the `distance` between
    the two in bytes. The distance is None if they are the same object.

    The namer of a call's outputs starts with the names of its `input_namer`.
    """

    def __init__(
        self,
        op: Op,
        hints: Hints,
        descriptions: Sequence[Tensor],
        aliasing: Aliasing,
        input_namer: "TensorNamer | None" = None,
    ) -> None:
        self.hints = hints
        self.first_occurrences: dict[str, int] = {}  # for each name that this namer gave, the index in `descriptions`
        # For each tensor of which a call touches only some rows, the keys in `hints` of the hints that name those rows.
        self.row_hints: dict[str, list[str]] = {}
        self._op = op
        self.descriptions = descriptions
        self._links = {link.tensor: link for link in aliasing} if aliasing else {}
        self._names: list[str] = list(input_namer._names) if input_namer else []  # one for each occurrence
        self._tensors: dict[str, Tensor] = dict(input_namer._tensors) if input_namer else {}

    def name_tensors_in(self, parameter: str, key: CacheKey) -> JsonNode:
        """Name the tensors in one argument or result, and return its JSON, in which each tensor appears by its name.

        `key` is a hashable form of the argument or result, which has everything but its tensors' values.
        """
        if is_tensor_key(key):  # the usual case, for speed
            return {"tensor": self._name_next_tensor(parameter, parameter)}
        return to_node(key, parameter, lambda path: self._name_next_tensor(path, parameter))

    def _name_next_tensor(self, path: str, parameter: str) -> str:
        index = len(self._names)
        hint = self.hints.get(path) or self.hints.get(parameter) or _NO_HINT
        tensor = self.descriptions[index]
        is_unhinted_float = hint is _NO_HINT and tensor.dtype in _FLOAT_DTYPES
        if not is_unhinted_float or path.endswith(BUFFER_SUFFIX):  # Most tensors skip this, for speed.
            tensor = _apply_hints(tensor, hint, path, self._op)
        link = self._links.get(index)
        if link is not None and link.distance is None:  # it is the same object as an earlier tensor
            name = self._names[link.target]
            self._merge_roles(name, tensor)
        else:
            name = path
            while name in self._tensors:
                name += "'"
            self.first_occurrences[name] = index
            self._tensors[name] = tensor
        if tensor.rows is not None or name in self.row_hints:
            self._note_rows(name, tensor, path if path in self.hints else parameter)
        self._names.append(name)
        return name

    def _note_rows(self, name: str, occurrence: Tensor, hint_name: str) -> None:
        """Note the hint that names a tensor's rows. If one occurrence has no such hint, the whole tensor is kept."""
        if name not in self.first_occurrences or self._tensors[name].rows is None:
            return
        if occurrence.rows is None:
            self._tensors[name] = replace(self._tensors[name], rows=None)
            del self.row_hints[name]
        else:
            self.row_hints.setdefault(name, []).append(hint_name)

    def _merge_roles(self, name: str, repeated: Tensor) -> None:
        """Give one role to a tensor that was passed twice with different roles: `inout` if either one writes."""
        first = self._tensors[name]
        if name in self.first_occurrences and first.role != repeated.role:
            is_written = first.role in _WRITING_ROLES or repeated.role in _WRITING_ROLES
            self._tensors[name] = replace(first, role="inout" if is_written else None)

    def tensors_with_groups(self) -> dict[str, Tensor]:
        """Return the tensors that this namer has named. Those that share memory get their `group` and `offset`."""
        for name, index in self.first_occurrences.items():
            link = self._links.get(index)
            if link is not None and link.distance is not None:
                target_name = self._names[link.target]
                target = self._tensors[target_name]
                group = target.group or target_name
                self._tensors[name] = replace(self._tensors[name], group=group, offset=target.offset + link.distance)
        return {name: self._tensors[name] for name in self.first_occurrences}


def _apply_hints(tensor: Tensor, hint: Arg, path: str, op: Op) -> Tensor:
    """Return the tensor's description, with the facts that the user's hint and the op declare about it."""
    fields = {} if hint is _NO_HINT else _fields_from_hint(tensor, hint, path, op)
    # `real` means that replay cannot use random values for the tensor. An op may declare that for all its integer and
    # boolean tensors.
    if op.real_integers and not DTYPES[tensor.dtype].is_float_or_complex:
        fields["real"] = True
    # This suffix marks the one buffer in which a `TensorSet` packs its tensors. Replay compares those tensors instead.
    if path.endswith(BUFFER_SUFFIX):
        fields["role"] = "scratch"
    return replace(tensor, **fields) if fields else tensor


def _fields_from_hint(tensor: Tensor, hint: Arg, path: str, op: Op) -> dict[str, Any]:
    """Return the fields of the tensor's description that the hint sets."""
    # A layout has a letter for each axis, as in "NCHW". "ARRAY" is the default, which fits any shape.
    layout = hint.layout
    if layout != "ARRAY" and len(layout) != len(tensor.shape):
        notices.warn_once(f"{op.name}: {path} has {len(tensor.shape)} axes, so its layout is not {layout}")
        layout = "ARRAY"
    # In a quantised tensor, a stored `q` stands for `(q - offset) * 2**position / scale`.
    quantisation = Quantisation(hint.position, hint.scale, hint.offset)
    # The indices of the touched rows differ from call to call. `Rows()` says that each call will fill them in.
    has_rows = hint.has_rows and bool(tensor.shape) and not tensor.unsupported
    return {
        # An op may write only a part of a touched row, so the row's old values matter even in an "out".
        "role": "inout" if has_rows and hint.role == "out" else hint.role,
        "rows": Rows() if has_rows else None,
        "real": hint.real,
        "layout": layout,
        "onchip_dtype": hint.onchip_dtype,  # the dtype in which the kernel computes, if it differs
        "quantisation": None if quantisation == Quantisation() else quantisation,
        "distribution": _distribution_of(hint),
    }


def _distribution_of(hint: Arg) -> Distribution | None:
    """Return the distribution from which replay draws the tensor's values if none were kept, or None."""
    if hint.range:
        return Uniform(*hint.range)
    if hint.gaussian:
        return Gaussian(*hint.gaussian)
    return None
