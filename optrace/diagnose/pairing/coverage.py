"""What the pairs leave out of each run, and whether the runs can be said to agree despite that.

A *tap* is a value that the program recorded with `optrace.tap`. A *pair* joins a tensor of each run, which are each
other's *partners*. Its `layout` has the *region* of each tensor that is compared, and a region's `cuts` are the ranges
to which its axes are narrowed. The *rest* of a tensor is what no pair compares. It is *padding* if it is extra rows,
a constant, or a few extra columns at one end, and if the other run has nothing that the rest could stand for.

`pairs.involving(tensor)` gives a tensor's pairs. A tensor's `name` is that of the module, op or `optrace.tap` that had
it, such as `layers.0.mlp`. Its `index` is its place in its run, and its `first` is the earliest tensor with the same
bytes. It has `terms` if it is the sum of several ranks' tensors. A run's `distinct` tensors are its taps and those that
repeat no earlier bytes. Its `last_results` are those of its last call.
"""

from bisect import bisect_left
from collections import defaultdict
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from optrace.diagnose.pairing.layouts import Region, is_transpose_or_reshape
from optrace.diagnose.pairing.likeness import TensorValues
from optrace.diagnose.pairing.pairs import PairSet
from optrace.diagnose.pairing.tensors import RunTensor, TensorRun

_LARGEST_SHARE_OF_EXTRA_COLUMNS = 0.25
_NEARBY_TENSORS = 8  # how many tensors before and after a partner are searched for its values
_SAMPLED_VALUES = 16


@dataclass
class RunCoverage:
    """How much of one run the pairs compare."""

    tensors: int = 0  # A tensor that repeats an earlier one is not counted, unless it is a tap.
    unpaired: list[RunTensor] = field(default_factory=list)
    # The next two have only what must be compared whole: taps, last results, and module results paired by name.
    partly_paired: list[RunTensor] = field(default_factory=list)  # The rest of each is not padding.
    padded: int = 0  # how many have a rest that is padding
    unpaired_last_result: RunTensor | None = None

    @property
    def unpaired_taps(self) -> list[RunTensor]:
        return [tensor for tensor in self.unpaired if tensor.is_tap]


def measure_coverage(run: TensorRun, pairs: PairSet, values: TensorValues) -> RunCoverage:
    """Return how much of a run, which is either of the two that `pairs` joins, is compared."""
    tensors = [
        tensor for tensor in run.unrepeated_tensors if not tensor.summed_tensors
    ]  # Sums over ranks have terms, and are left out.
    coverage = RunCoverage(len(tensors), [tensor for tensor in tensors if not pairs.involving(tensor)])
    last_results = run.last_results()
    leftovers = _UnpairedTensors(pairs.run_b if run is pairs.run_a else pairs.run_a, pairs, values)
    needed_whole = [tensor for tensor in tensors if tensor.is_tap or _is_module_result_paired_by_name(tensor, pairs)]
    for tensor in dict.fromkeys(needed_whole + last_results[:1]):
        parts = _list_compared_parts(tensor, pairs)
        if not _has_rest(tensor, parts):
            continue
        if _is_rest_like_padding(tensor, parts, values) and not leftovers.may_stand_for_rest(tensor, parts):
            coverage.padded += 1
        else:
            coverage.partly_paired.append(tensor)
    if last_results:
        latest = max(
            last_results, key=lambda tensor: tensor.first_with_same_bytes.position_in_run
        )  # the one whose values were computed last
        if not (pairs.involving(last_results[0]) or pairs.involving(latest)):
            coverage.unpaired_last_result = last_results[0]
    return coverage


def _is_module_result_paired_by_name(tensor: RunTensor, pairs: PairSet) -> bool:
    # The kind "layer" means a module's call. `is_stored_in_argument` means that the module put the tensor into an
    # argument, such as a KV cache, and did not return it.
    is_module_result = tensor.call_kind == "layer" and tensor.is_output and not tensor.is_stored_in_argument
    return is_module_result and any(pair.paired_by == "name" for pair in pairs.involving(tensor))


class _ComparedPart(NamedTuple):
    """A region of a tensor, and the tensor of the other run that it is compared with."""

    region: Region
    partner: RunTensor


class _UnpairedTensors:
    """The tensors of one run that have no partner. A wrong part of a tensor of the other run may belong to one."""

    def __init__(self, run: TensorRun, pairs: PairSet, values: TensorValues) -> None:
        self._values = values
        self._by_count: dict[int, list[RunTensor]] = defaultdict(list)  # by number of elements, in the run's order
        places = set()
        paired_places = set()
        for tensor in run.tensors:
            if tensor.summed_tensors or not tensor.is_float:
                continue
            place = (tensor.name, tensor.call.step, tensor.rank)
            places.add(place)
            if pairs.involving(tensor):
                paired_places.add(place)
            elif tensor.has_values:
                self._by_count[tensor.element_count].append(tensor)
        self._names_unpaired_in_some_step_or_rank = {name for name, _, _ in places - paired_places}

    def may_stand_for_rest(self, tensor: RunTensor, parts: list[_ComparedPart]) -> bool:
        """Return whether a partner is a slice of an unpaired tensor, or is unpaired in another step or rank."""
        if self._is_slice_of_unpaired(parts[0].partner, tensor):
            return True
        return any(part.partner.name in self._names_unpaired_in_some_step_or_rank for part in parts)

    def _is_slice_of_unpaired(self, partner: RunTensor, tensor: RunTensor) -> bool:
        """Return whether the partner's values also lie in a nearby unpaired tensor that fits all of `tensor`."""
        same_size = self._by_count[tensor.element_count]
        position = bisect_left(same_size, partner.position_in_run, key=lambda other: other.position_in_run)
        nearby = same_size[max(position - _NEARBY_TENSORS, 0) : position + _NEARBY_TENSORS]
        # Axes fit if one shape becomes the other by a transpose and a reshape.
        fitting = [other for other in nearby if is_transpose_or_reshape(other.shape, tensor.shape)]
        sample = self._values.read(partner)[:: max(partner.element_count // _SAMPLED_VALUES, 1)]
        return any(all((self._values.read(other) == value).any() for value in sample) for other in fitting)


def _list_compared_parts(tensor: RunTensor, pairs: PairSet) -> list[_ComparedPart]:
    """Return the compared parts of the tensor. Unless it is a tap, those of tensors with the same bytes count too."""
    parts = []
    for pair in pairs.involving(tensor):
        if pair.layout is not None and pair.a.first_with_same_bytes is tensor.first_with_same_bytes:
            parts.append(_ComparedPart(pair.layout.a, pair.b))
        elif pair.layout is not None and pair.b.first_with_same_bytes is tensor.first_with_same_bytes:
            parts.append(_ComparedPart(pair.layout.b, pair.a))
    return parts


def _has_rest(tensor: RunTensor, parts: list[_ComparedPart]) -> bool:
    """Return whether some of the tensor is compared, but not all of it."""
    if not parts or not all(part.region.cuts for part in parts):
        return False
    is_compared = np.zeros(tensor.element_count, bool)
    for part in parts:
        # `cut` returns a view of the elements in the region.
        part.region.select(is_compared)[...] = True
    return not is_compared.all()


def _is_rest_like_padding(tensor: RunTensor, parts: list[_ComparedPart], values: TensorValues) -> bool:
    """Return whether the rest is only extra rows, and extra columns that are few or constant."""
    is_in_compared_columns = np.zeros(tensor.element_count, bool)
    for region, partner in parts:
        is_reshaped = region.shape != tensor.shape
        # A cut along rows keeps some tokens or sequences. Any other cut keeps some features, called columns here.
        column_cuts = [cut for cut in region.cuts if is_reshaped or not region.is_cut_along_rows(cut, partner.shape)]
        region._replace(cuts=tuple(column_cuts)).select(is_in_compared_columns)[...] = True
    extra_columns = values.read(tensor)[~is_in_compared_columns]
    is_small = len(parts) == 1 and extra_columns.size <= _LARGEST_SHARE_OF_EXTRA_COLUMNS * tensor.element_count
    return is_small or len(np.unique(extra_columns)) <= 1
