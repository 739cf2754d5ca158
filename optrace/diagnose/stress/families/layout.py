"""The stress test `layout`: each input transposed, stepped, sliced, broadcast, misaligned, far apart or passed twice.

A *variant* is a copy of a recorded call with other sizes, layouts or values. An *attempt* (`VariantToTry`) is a variant
to judge the kernel on. It has a text that says what is unusual about it. A generator of attempts yields None after a
step that gave no attempt, so that other generators get a turn. `base` is the variant from which attempts are derived,
and on which the kernel passes.

`call` is the recorded call with what is known about it, such as which inputs are valid. A `Tensor` is the description
of one input. Its strides count elements, and its offset counts bytes.
"""

from collections.abc import Callable
from itertools import combinations, islice, product

import numpy as np
from msgspec.structs import replace
from numpy.random import Generator

from optrace.diagnose.stress.attempt import Attempts, NothingToTry, VariantToTry
from optrace.diagnose.stress.stressed_call import StressedCall
from optrace.diagnose.stress.study.overlap import may_write_over
from optrace.diagnose.stress.valid_inputs.arrays import are_close
from optrace.diagnose.variants.variant import Variant
from optrace.model.descriptor import INT32_LIMIT, row_major_strides
from optrace.model.record import Tensor
from optrace.runtime.memory import storage_groups

_MOST_INPUTS = 12
_MOST_PAIRS = 6
_MOST_FAR_ROWS = 600  # Each row that lies far from the others takes memory pages of its own.

_Strides = tuple[int, ...]


def _in_order(shape: tuple[int, ...], order: list[int]) -> _Strides:
    """Return the strides of a dense tensor whose axes lie in memory in this order, outermost first."""
    strides = row_major_strides(tuple(shape[axis] for axis in order))
    return tuple(strides[order.index(axis)] for axis in range(len(shape)))


def _transposed(shape: tuple[int, ...]) -> _Strides:
    axes = list(range(len(shape)))
    return _in_order(shape, axes[:-2] + axes[-2:][::-1])


def _middle_axes_swapped(shape: tuple[int, ...]) -> _Strides:
    axes = list(range(len(shape)))
    return _in_order(shape, axes[:-3] + axes[-3:-1][::-1] + axes[-1:])


def _channels_last(shape: tuple[int, ...]) -> _Strides:
    axes = list(range(len(shape)))
    return _in_order(shape, axes[:1] + axes[2:] + axes[1:2])


def _sliced_rows(shape: tuple[int, ...]) -> _Strides:
    return row_major_strides((*shape[:-1], shape[-1] + 16))


def _sliced_planes(shape: tuple[int, ...]) -> _Strides:
    """Return the strides of a slice from a tensor whose second axis is longer."""
    return row_major_strides(tuple(size + 2 if axis == 1 else size for axis, size in enumerate(shape)))


# The words for each layout, and the function that gives its strides for a shape.
_LAYOUTS: dict[str, Callable[[tuple[int, ...]], _Strides]] = {
    "transposed": _transposed,
    "sliced from wider rows": _sliced_rows,
    "stepped": lambda shape: tuple(2 * stride for stride in row_major_strides(shape)),
    "contiguous": row_major_strides,
    "with two axes swapped": _middle_axes_swapped,
    "with its channels last": _channels_last,
    "sliced along its second axis": _sliced_planes,
    "in column-major order": lambda shape: row_major_strides(shape[::-1])[::-1],
}


def attempts(call: StressedCall, generator: Generator) -> Attempts:
    """Yield the call with its inputs laid out in other ways."""
    if not call.runner.setup.framework_has_strides:
        raise NothingToTry("its framework has no strides")
    if not _movable_inputs(call, call.small_variant):
        raise NothingToTry("it has no tensor that can be laid out anew")
    yield from layout_attempts(call, call.small_variant)
    # The same layouts are then tried at other sizes. None stands for sizes at which the kernel does not pass anyway.
    for base in call.other_passing_variants():
        yield from layout_attempts(call, base) if base else [None]


def layout_attempts(call: StressedCall, base: Variant) -> Attempts:
    """Yield all the other layouts of one variant."""
    names = _movable_inputs(call, base)[:_MOST_INPUTS]
    yield from _with_other_strides(call, base, names)
    for name in names:
        tensor = base.tensors[name]
        description = f"{name} to start {tensor.itemsize} bytes past an aligned address"
        yield VariantToTry(_with_layouts(base, {name: replace(tensor, offset=tensor.itemsize)}), description)
    # These two layouts change the values that the kernel finds.
    if not call.why_values_are_fixed:
        yield from _broadcast(call, base, names)
        yield from islice(_passed_twice(call, base, names), _MOST_PAIRS)
    # On the CPU, the untouched memory between distant rows costs nothing.
    if call.runner.setup.is_on_cpu:
        yield from _far_apart(call, base, names)


def _movable_inputs(call: StressedCall, variant: Variant) -> list[str]:
    """Return the inputs that have elements, and that overlap no input which is written."""
    names = []
    # Immovable tensors are packed into one buffer, so they have to stay where they are.
    must_keep_sharing = _written_inputs(call, variant) | variant.immovable_tensors
    # Each group has the tensors that share one block of memory. The role "scratch" marks a workspace.
    for group in storage_groups(variant.record.tensors):
        if len(group) == 1 or must_keep_sharing.isdisjoint(group):
            names += [name for name, tensor in group.items() if tensor.count and tensor.role != "scratch"]
    # A tensor has a `stride_unit` if its strides are not whole elements.
    return [name for name in names if not variant.tensors[name].stride_unit]


def _with_layouts(variant: Variant, tensors: dict[str, Tensor]) -> Variant:
    """Return the variant with these inputs laid out as described, each in memory of its own."""
    kept = {name: tensor for name, tensor in variant.tensors.items() if name not in tensors}
    # Tensors that share memory have the first one's name as their `group`. If that one leaves, they need another name.
    regrouped = {
        name: replace(tensor, group=f"once with {tensor.group}")
        for name, tensor in kept.items()
        if tensor.group in tensors
    }
    moved = {name: replace(tensor, group=None) for name, tensor in tensors.items()}
    # Where tensors overlapped, one had overwritten another. They keep the values that the kernel would have found.
    return variant.with_values(variant.values_seen_by_kernel()).with_layouts(kept | regrouped | moved)


def _with_strides(call: StressedCall, base: Variant, name: str, strides: _Strides) -> Tensor | None:
    """Return an input with these strides, or None if they are not new, or if the kernel could not learn of them."""
    old = base.tensors[name]
    new = replace(old, strides=strides, offset=0)
    if not new.has_other_strides_than(old):
        return None
    changed_dims = [dim for dim, stride in enumerate(strides) if stride != old.element_strides[dim]]
    return new if all(_learns_of_new_stride(call, base, name, dim) for dim in changed_dims) else None


def _learns_of_new_stride(call: StressedCall, base: Variant, name: str, dim: int) -> bool:
    """Return whether the kernel would be told a new stride, either by an argument or by the tensor object itself."""
    # These integer arguments repeat a tensor's stride or element count, and are updated when the tensor changes.
    passed_dims = {source.dim for source in base.stride_and_count_arguments.values() if source.tensor == name} - {None}
    # A kernel that is launched on a grid, as in Triton, gets pointers, so it knows only the strides that are passed.
    if passed_dims or call.valid_inputs.arguments.is_grid_launch:
        return dim in passed_dims
    # An argument that the reference ignores, and that equals the stride, would be left with the old value.
    stride = base.tensors[name].element_strides[dim]
    return stride == 1 or all(base.integer_arguments[argument] != stride for argument in call.ints_ignored_by_reference)


def _with_other_strides(call: StressedCall, base: Variant, names: list[str]) -> Attempts:
    """Yield each layout for each of these inputs, and for all of them at once."""
    seen = set()
    for words, strides_for in _LAYOUTS.items():
        changed = {}
        for name in (name for name in names if base.shapes[name]):
            tensor = _with_strides(call, base, name, strides_for(base.shapes[name]))
            if tensor and (name, tensor.strides) not in seen:
                seen.add((name, tensor.strides))
                changed[name] = tensor
                yield VariantToTry(_with_layouts(base, {name: tensor}), f"{name} {words}")
        if len(changed) > 1:
            yield VariantToTry(_with_layouts(base, changed), f"{' and '.join(changed)} {words}")


def _written_inputs(call: StressedCall, base: Variant) -> set[str]:
    outcome = base.record.outcome  # how the recorded call ended; `changed` names the inputs that it wrote
    # The roles "out" and "inout" mark the tensors that are declared as written.
    by_role = {name for name, tensor in base.record.tensors.items() if tensor.role in ("out", "inout")}
    return by_role | call.runner.setup.written_inputs | set(outcome.changed if outcome else ())


def _broadcast(call: StressedCall, base: Variant, names: list[str]) -> Attempts:
    """Yield each read-only float input or mask with a stride of 0, along its first axis and then along its last."""
    valid_inputs = call.valid_inputs
    read_only = [name for name in names if name not in _written_inputs(call, base)]
    for name in (name for name in read_only if name in valid_inputs.floats or name in valid_inputs.masks):
        shape = base.shapes[name]
        for axis in dict.fromkeys((0, len(shape) - 1) if shape else ()):
            strides = list(row_major_strides((*shape[:axis], 1, *shape[axis + 1 :])))
            strides[axis] = 0
            values = np.broadcast_to(np.take(base.values[name], [0], axis), shape)
            tensor = _with_strides(call, base, name, tuple(strides))
            # Broadcasting must not break what the op may rely on in floats, such as rows that sum to 1. That is so if
            # `restore_structure` has nothing to change.
            if tensor and (
                name in valid_inputs.masks or are_close(valid_inputs.floats[name].restore_structure(values), values)
            ):
                variant = _with_layouts(base, {name: tensor}).with_values({name: values})
                yield VariantToTry(variant, f"{name} broadcast along dim {axis}")


def _far_apart(call: StressedCall, base: Variant, names: list[str]) -> Attempts:
    """Yield each input with its last row past 2^31 elements. Each stride alone still fits in 32 bits."""
    for name in names:
        shape = base.shapes[name]
        axis = next((axis for axis, size in enumerate(shape) if size > 2), None)
        if axis is None or np.prod(shape[: axis + 1]) > _MOST_FAR_ROWS:
            continue
        strides = list(row_major_strides(shape))
        far_stride = (INT32_LIMIT // (shape[axis] - 1) // 64 + 1) * 64 + strides[axis]
        strides[: axis + 1] = [far_stride * stride for stride in row_major_strides(shape[: axis + 1])]
        if max(strides) < INT32_LIMIT and (tensor := _with_strides(call, base, name, tuple(strides))):
            yield VariantToTry(_with_layouts(base, {name: tensor}), f"elements of {name} past an offset of 2^31")


def _passed_twice(call: StressedCall, base: Variant, names: list[str]) -> Attempts:
    """Yield the call with a read-only float input also passed in place of another input, which may be an output."""
    floats, written = call.valid_inputs.floats, _written_inputs(call, base)
    read_only = [name for name in names if name in floats and name not in written]
    outputs = [name for name in names if name in written]
    for first, second in [*product(read_only, outputs), *combinations(read_only, 2)]:
        one, other = base.tensors[first], base.tensors[second]
        if (one.shape, one.dtype, one.device) != (other.shape, other.dtype, other.device):
            continue
        if one.has_other_strides_than(other) and not _with_strides(call, base, second, one.element_strides):
            continue
        values = base.values[first]
        # The first input's values must be valid for the second input too, so `make_valid` must have nothing to change.
        if second in floats and not are_close(floats[second].make_valid(values), values):
            continue
        apart = _with_layouts(base, {first: one, second: other})
        apart = apart.with_values({second: values} if second in base.values else {})
        # `traits` are flags such as conjugation. Tensors with one `group` share their memory.
        joined = replace(apart.layouts[first], role=other.role, traits=other.traits, group=first)
        together = apart.with_layouts({second: joined})
        # An output may be an input only if the op works element by element, and the reference's results stay the same.
        is_valid = second not in written or may_write_over(call.runner, apart, together, first, second)
        yield VariantToTry(together, f"one tensor as both {first} and {second}") if is_valid else None
