"""The same case for another framework, another device or a higher precision."""

from typing import Any

import numpy as np
from msgspec.structs import replace

from optrace.metrics.default.cancellation import Nudge
from optrace.model.dtypes import DTYPES, numpy_dtype
from optrace.model.elements import Array, resolve_conj_neg
from optrace.model.record import Node, Record, Tensor
from optrace.runtime import adapters
from optrace.runtime.build import fill_block
from optrace.runtime.memory import HostBlock, storage_groups
from optrace.store.case import Case, map_tensors

_WIDER = {
    name: "complex128" if dtype.kind == "complex" else "float64" for name, dtype in DTYPES.items() if dtype.inexact
}


def placed(tensors: dict[str, Tensor], framework: str | None, fallback: str, device: str | None) -> dict[str, Tensor]:
    """The tensors in `framework` and on `device`, where those are given."""
    # In a call on an accelerator, what was on the host (a scalar, a list of lengths) has to stay there.
    moves_host = all(tensor.device == "cpu" for tensor in tensors.values())

    def place(tensor: Tensor) -> Tensor:
        target = framework or tensor.framework or fallback
        moves = device and (moves_host or tensor.device != "cpu") and "host" not in tensor.traits
        at = "cpu" if target == "numpy" else device if moves else tensor.device
        if (target, at) == (tensor.framework, tensor.device):
            return tensor
        moved = replace(tensor, framework=target, device=at)
        return moved if target == tensor.framework else _portable(moved)

    return {name: place(tensor) for name, tensor in tensors.items()}


def _portable(tensor: Tensor) -> Tensor:
    """Without what only its own framework can express."""
    if tensor.stride_unit or min(tensor.strides or (0,)) < 0 or {"big_endian", "conj", "neg"} & {*tensor.traits}:
        return _dense(tensor, tensor.dtype)
    return replace(tensor, traits=()) if tensor.traits else tensor


def _dense(tensor: Tensor, dtype: str) -> Tensor:
    return replace(tensor, dtype=dtype, strides=None, stride_unit=None, offset=0, group=None, traits=())


def input_values(case: Case, name: str) -> Array:
    """What a kernel sees in this input. Where generated tensors overlap, that takes building their group."""
    tensor = case.record.tensors[name]
    group = next(group for group in storage_groups(case.record.tensors) if name in group)
    if tensor.has_values or len(group) == 1:
        return resolve_conj_neg(case.read_input(name), tensor)
    block = HostBlock(group)
    fill_block(block, case.read_input)
    return resolve_conj_neg(block.view(name), tensor)


class Widened(Case):
    """The case with its floats in double precision, and the same values but for the nudge."""

    def __init__(self, narrow: Case, nudge: Nudge | None = None) -> None:
        record = map_tensors(narrow.record, lambda _, t: _dense(t, _WIDER.get(t.dtype, t.dtype)))
        trees: dict[str, Any] = {field: _widen(getattr(record, field)) for field in ("args", "kwargs", "params")}
        # No autocast and no TF32; and a framework that has to be asked for 64 bits is asked.
        state = {framework: {"double": True} for framework in adapters.frameworks()}
        super().__init__(replace(record, state=state, **trees), narrow.path, narrow.id)
        self._narrow, self.nudge = narrow, nudge

    def read_input(self, name: str) -> Array:
        dtype = self.record.tensors[name].dtype
        with np.errstate(invalid="ignore"):
            values = input_values(self._narrow, name).astype(numpy_dtype(dtype))
            return self.nudge.applied(name, values) if self.nudge and dtype in _WIDER else values

    @staticmethod
    def helps(record: Record) -> bool:
        return any(_WIDER.get(tensor.dtype, tensor.dtype) != tensor.dtype for _, tensor in record.all_tensors)


def _widen(node: Node) -> Node:
    if isinstance(node, list):
        return [_widen(item) for item in node]
    if not isinstance(node, dict):
        return node
    if str(node.get("type")).endswith((".dtype", ".class")) and isinstance(node.get("value"), str):
        return node | {"value": _WIDER.get(node["value"], node["value"])}
    return {key: _widen(item) for key, item in node.items()}
