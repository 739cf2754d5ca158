"""Incoming gradients: the random gradients, drawn from a fixed seed, that replay sends into a call's outputs.

They are added to the case as further inputs. So they are treated like any input: they are checked for changes and for
writes out of bounds, and can be converted to float64.

An *incoming layout* says how they lie in memory. Autograd hands a backward pass whatever the next op gave, such as one
broadcast number from `sum`. A case may name a layout in its `meta`, and the gradients are otherwise contiguous.

A `Tensor` describes one tensor. A case's `source` is the object from which its values are read.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal, TypeAlias, get_args

import numpy as np
from msgspec.structs import replace as replace_fields

from optrace.model.descriptor import row_major_strides
from optrace.model.dtypes import DTYPES, numpy_dtype
from optrace.model.elements import Array
from optrace.model.errors import CaseError
from optrace.model.record import Tensor
from optrace.replay.calling.bfloat16 import truncate_to_bfloat16
from optrace.store.case import Case

IncomingLayout: TypeAlias = Literal["contiguous", "transposed", "stepped", "sliced", "broadcast", "broadcast rows"]
INCOMING_LAYOUTS: tuple[IncomingLayout, ...] = get_args(IncomingLayout)

_META_KEY = "incoming_gradient"


def with_incoming_layout(case: Case, layout: IncomingLayout) -> Case:
    """Return the case with a layout for its incoming gradients. A kernel that writes to them then fails."""
    return replace(case, record=replace_fields(case.record, meta=case.record.meta | {_META_KEY: layout}))


def incoming_layout_of(case: Case) -> IncomingLayout | None:
    """Return the layout that the case names, if any."""
    layout: IncomingLayout | None = case.record.meta.get(_META_KEY)
    if layout is not None and layout not in INCOMING_LAYOUTS:
        raise CaseError(f"{case.path}: {_META_KEY} is {layout!r}, and not one of {', '.join(INCOMING_LAYOUTS)}")
    return layout


def incoming_name(output_name: str) -> str:
    """Return the name that the gradient of this output has among a case's inputs."""
    return f"the incoming gradient of {output_name}"


def with_incoming_gradients(case: Case, outputs: Mapping[str, Tensor], is_contiguous: bool = False) -> Case:
    """Return the case with one more input for each of these outputs, which holds its gradient.

    With `is_contiguous`, the gradients have the values that the case's layout gives them, but not its strides.
    """
    layout = incoming_layout_of(case)
    gradients = {
        incoming_name(name): replace_fields(output, strides=_strides_for(output.shape, layout), role="in")
        for name, output in outputs.items()
    }
    source = _ValuesWithIncoming(case, gradients)
    if is_contiguous:
        gradients = {name: replace_fields(gradient, strides=None) for name, gradient in gradients.items()}
    return replace(case, record=replace_fields(case.record, tensors=case.record.tensors | gradients), source=source)


def _strides_for(shape: tuple[int, ...], layout: IncomingLayout | None) -> tuple[int, ...] | None:
    if not shape:
        return None
    *leading_sizes, row_length = shape
    match layout:
        case "transposed":
            return row_major_strides(shape[::-1])[::-1]
        case "stepped":
            return tuple(2 * stride for stride in row_major_strides(shape))
        case "sliced":  # from rows that are wider, as the backward pass of `cat` gives it
            return row_major_strides((*leading_sizes, 2 * row_length))
        case "broadcast":  # as from `sum()`
            return (0,) * len(shape)
        case "broadcast rows":  # as from `sum(-1)`
            return (*row_major_strides(tuple(leading_sizes)), 0)
    return None


@dataclass(frozen=True)
class _ValuesWithIncoming:
    """The source of a case's values and of its incoming gradients, which it draws when they are read."""

    case: Case
    gradients: dict[str, Tensor]

    def read(self, case_path: Path, name: str, tensor: Tensor) -> Array | None:
        if name not in self.gradients:
            return self.case.read_input(name)
        # `cut_to_touched_rows` is the rows of the tensor that the call touches, which are usually all.
        return _draw(self.gradients[name].cut_to_touched_rows, seed=list(self.gradients).index(name))


def _draw(gradient: Tensor, seed: int) -> Array:
    """Return normally distributed values, which repeat along each axis that is broadcast.

    The script that `optrace repro` writes must draw the same values with any version of NumPy. Only `RandomState`
    promises that.
    """
    generator = np.random.RandomState(seed)
    shape = [size if stride else 1 for size, stride in zip(gradient.shape, gradient.element_strides, strict=True)]
    values: Array = generator.standard_normal(shape)
    if DTYPES[gradient.dtype].kind == "complex":
        values = np.asarray(values + 1j * generator.standard_normal(shape))
    is_bfloat16 = gradient.dtype == "bfloat16"
    values = truncate_to_bfloat16(values) if is_bfloat16 else values.astype(numpy_dtype(gradient.dtype))
    return np.broadcast_to(values, gradient.shape)
