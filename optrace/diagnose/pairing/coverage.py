"""Finding what the pairs of tensors leave out of each run.

A *pair* joins a tensor of each run, and these two are each other's *partners*. A pair may compare only a *region* of a
tensor. Each *cut* of a region narrows one axis to a range. The *rest* of a paired tensor is the part that no pair
compares.

A rest is *extra* if the other run has nothing that it could stand for, and if it looks like padding: whole rows, a
constant, or a few columns at one end. *Rows* are tokens or sequences, and *columns* are features. Only the user knows
whether extra rows are padding, or are missing from the other run by mistake.

A *tap* is a value that the program recorded with `optrace.tap`. A *step* is one turn of the program's main loop. A
*rank* is one process of a distributed run.
"""

from bisect import bisect_left
from collections import defaultdict
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from optrace.diagnose.pairing.layouts import Cut, Region, is_transpose_or_reshape
from optrace.diagnose.pairing.likeness import TensorValues
from optrace.diagnose.pairing.pairs import PairSet
from optrace.diagnose.pairing.tensor_runs import TensorRun
from optrace.diagnose.pairing.tensors import RunTensor

_LARGEST_SHARE_OF_EXTRA_COLUMNS = 0.25
_NEARBY_TENSORS = 8  # how many tensors before and after a partner are searched for its values
_SAMPLED_VALUES = 16


@dataclass
class RunCoverage:
    """How much of one run the pairs compare."""

    tensor_count: int  # A tensor that repeats an earlier one is not counted, unless it is a tap.
    unpaired: list[RunTensor]
    with_extra_rows: list[RunTensor] = field(default_factory=list)
    partly_paired: list[RunTensor] = field(default_factory=list)  # The rest of each is not extra, so it may be wrong.
    unpaired_last_result: RunTensor | None = None
    # The unpaired tensors of other steps that have the same name as the run's last result.
    unpaired_results_of_steps: list[RunTensor] = field(default_factory=list)

    @property
    def unpaired_taps(self) -> list[RunTensor]:
        return [tensor for tensor in self.unpaired if tensor.is_tap]


def measure_coverage(run: TensorRun, pairs: PairSet, values: TensorValues) -> RunCoverage:
    """Return how much of `run` the pairs compare. `run` is either of the two runs that `pairs` joins."""
    tensors = [tensor for tensor in run.unrepeated_tensors if not tensor.is_sum_over_ranks]
    coverage = RunCoverage(len(tensors), [tensor for tensor in tensors if not pairs.involving(tensor)])
    final_results = _check_final_results(run, pairs, coverage)
    named = [tensor for tensor in tensors if tensor.is_tap or _is_module_result_paired_by_name(tensor, pairs)]
    must_be_compared_whole = {*named, *final_results}
    other_unpaired = _UnpairedTensors(pairs.run_b if run is pairs.run_a else pairs.run_a, pairs, values)
    for tensor in _without_repeats([*named, *final_results, *tensors]):
        parts = _list_compared_parts(tensor, pairs)
        if not _has_rest(tensor, parts):
            continue
        if tensor not in must_be_compared_whole:
            if _is_result_with_extra_rows(tensor, parts):
                coverage.with_extra_rows.append(tensor)
        elif _is_rest_like_padding(tensor, parts, values) and not other_unpaired.may_stand_for_rest(tensor, parts):
            coverage.with_extra_rows.append(tensor)
        else:
            coverage.partly_paired.append(tensor)
    return coverage


def _check_final_results(run: TensorRun, pairs: PairSet, coverage: RunCoverage) -> list[RunTensor]:
    """Return the run's last result, and the result of that name in each other step.

    Those that have no partner are noted in `coverage`.
    """
    last_results = run.last_results()
    if not last_results:
        return []
    computed_last = max(last_results, key=lambda tensor: tensor.first_with_same_bytes.position_in_run)
    paired = [tensor for tensor in (last_results[0], computed_last) if pairs.involving(tensor)]
    if not paired:
        coverage.unpaired_last_result = last_results[0]
        return []
    results = run.list_same_result_in_each_step(paired[0])
    coverage.unpaired_results_of_steps = [
        tensor for tensor in results if not (tensor.is_tap or pairs.involving(tensor))
    ]
    return results


def _without_repeats(tensors: list[RunTensor]) -> list[RunTensor]:
    """Return each tap once, and the first of the other tensors that have the same bytes."""
    kept: dict[RunTensor, RunTensor] = {}
    for tensor in tensors:
        kept.setdefault(tensor if tensor.is_tap else tensor.first_with_same_bytes, tensor)
    return list(kept.values())


def _is_module_result_paired_by_name(tensor: RunTensor, pairs: PairSet) -> bool:
    is_module_result = tensor.is_from_module_call and tensor.is_output and not tensor.is_stored_in_argument
    return is_module_result and any(pair.paired_by == "name" for pair in pairs.involving(tensor))


class _ComparedPart(NamedTuple):
    """A region of a tensor, and the tensor of the other run that it is compared with."""

    region: Region
    partner: RunTensor


class _UnpairedTensors:
    """The tensors of one run that have no partner. One of them may stand for the rest of a tensor of the other run."""

    def __init__(self, run: TensorRun, pairs: PairSet, values: TensorValues) -> None:
        self._values = values
        self._by_count: dict[int, list[RunTensor]] = defaultdict(list)  # by number of elements, in the run's order
        places = set()
        paired_places = set()
        for tensor in run.tensors:
            if tensor.is_sum_over_ranks or not tensor.is_float:
                continue
            place = (tensor.name, tensor.call.step, tensor.rank)
            places.add(place)
            if pairs.involving(tensor):
                paired_places.add(place)
            elif tensor.has_values:
                self._by_count[tensor.element_count].append(tensor)
        self._names_unpaired_in_some_step_or_rank = {name for name, _, _ in places - paired_places}

    def may_stand_for_rest(self, tensor: RunTensor, parts: list[_ComparedPart]) -> bool:
        """Return whether some unpaired tensor may stand for the rest of `tensor`, which is of the other run.

        That is so if the partner of `tensor` is a slice of an unpaired tensor, or if a tensor with the partner's name
        is unpaired in another step or rank.
        """
        if self._is_slice_of_unpaired(parts[0].partner, tensor):
            return True
        return any(part.partner.name in self._names_unpaired_in_some_step_or_rank for part in parts)

    def _is_slice_of_unpaired(self, partner: RunTensor, tensor: RunTensor) -> bool:
        """Return whether the partner's values also lie in a nearby unpaired tensor whose shape fits all of `tensor`."""
        same_size = self._by_count[tensor.element_count]
        position = bisect_left(same_size, partner.position_in_run, key=lambda other: other.position_in_run)
        nearby = same_size[max(position - _NEARBY_TENSORS, 0) : position + _NEARBY_TENSORS]
        fitting = [other for other in nearby if is_transpose_or_reshape(other.shape, tensor.shape)]
        sample = self._values.read(partner)[:: max(partner.element_count // _SAMPLED_VALUES, 1)]
        return any(all((self._values.read(other) == value).any() for value in sample) for other in fitting)


def _list_compared_parts(tensor: RunTensor, pairs: PairSet) -> list[_ComparedPart]:
    """Return the compared parts of the tensor. Unless it is a tap, those of tensors with the same bytes count too."""
    parts = []
    for pair in pairs.involving(tensor):
        if pair.layout is None:  # The shapes do not fit. Otherwise the layout has a region of each tensor.
            continue
        for paired, region, partner in ((pair.a, pair.layout.a, pair.b), (pair.b, pair.layout.b, pair.a)):
            originals = [other.first_with_same_bytes for other in (paired, *paired.summed_tensors)]
            if tensor.first_with_same_bytes in originals:
                parts.append(_ComparedPart(region, partner))
    return parts


def _has_rest(tensor: RunTensor, parts: list[_ComparedPart]) -> bool:
    """Return whether some of the tensor is compared, but not all of it."""
    if not parts or not all(part.region.cuts for part in parts):
        return False
    is_compared = np.zeros(tensor.element_count, bool)
    for part in parts:
        part.region.select(is_compared)[...] = True  # `select` returns a view.
    return not is_compared.all()


def _is_result_with_extra_rows(tensor: RunTensor, parts: list[_ComparedPart]) -> bool:
    """Return whether a call returned the tensor, and some of its rows are not compared at all.

    A tensor that a call stored in an argument does not count, since a KV cache also has the rows of earlier steps. Nor
    does a result of a built-in op like `aten.slice`, since such ops cut tensors in many ways.
    """
    is_among_framework_ops = tensor.is_from_framework_op and not any(part.partner.is_tap for part in parts)
    if not tensor.is_output or tensor.is_stored_in_argument or is_among_framework_ops:
        return False
    whole_rows = [part._replace(region=part.region._replace(cuts=_list_row_cuts(tensor, part))) for part in parts]
    return _has_rest(tensor, whole_rows)


def _list_row_cuts(tensor: RunTensor, part: _ComparedPart) -> tuple[Cut, ...]:
    """Return those of the part's cuts that select rows. Its other cuts select columns."""
    if part.region.shape != tensor.shape:
        return ()
    return tuple(cut for cut in part.region.cuts if part.region.is_cut_along_rows(cut, part.partner.shape))


def _is_rest_like_padding(tensor: RunTensor, parts: list[_ComparedPart], values: TensorValues) -> bool:
    """Return whether the rest is only extra rows, and extra columns that are few or constant."""
    is_in_compared_columns = np.zeros(tensor.element_count, bool)
    for part in parts:
        column_cuts = tuple(cut for cut in part.region.cuts if cut not in _list_row_cuts(tensor, part))
        part.region._replace(cuts=column_cuts).select(is_in_compared_columns)[...] = True
    extra_columns = values.read(tensor)[~is_in_compared_columns]
    is_small = len(parts) == 1 and extra_columns.size <= _LARGEST_SHARE_OF_EXTRA_COLUMNS * tensor.element_count
    return is_small or len(np.unique(extra_columns)) <= 1
