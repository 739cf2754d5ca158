"""Measuring how alike two tensors are, and finding the layout in which they are most alike.

A *layout* has a *region* of each tensor: the part, in some order of its axes, that stands for the other's. Each of a
region's *cuts* narrows an axis to a range. The *distance* of two arrays is 0 if they are equal, and about 0.7 if they
are unrelated. It is measured from each array's mean, with outliers clipped, because neighbouring layers share their
means and outliers.

A *fingerprint* is the few numbers that `--stats` logs in place of a tensor's values. Among them are eight
*projections*, which are sums of the values with fixed random weights. `projected_norm` is the norm without NaN, Inf and
the hugely negative numbers of an attention mask.
"""

import math
from collections import OrderedDict
from functools import cache, lru_cache
from typing import NamedTuple

import numpy as np

from optrace.diagnose.fingerprinted_calls import fingerprint_of
from optrace.diagnose.pairing.layouts import NO_CUT, Layout, Region, Shape, list_layouts, reshape_layout
from optrace.diagnose.pairing.tensors import RunTensor
from optrace.metrics.default.scale import MASK_MAGNITUDE
from optrace.model.descriptor import row_major_strides
from optrace.model.elements import Array
from optrace.model.fingerprints import ValueFingerprint

UNRELATED_DISTANCE = 0.7  # the distance of two independent normal arrays

_SCREENED_ELEMENTS = 32  # Every layout is tried on this many elements.
_CHECKED_ELEMENTS = 1024  # The best layouts are then checked on this many.
_CHECKED_CANDIDATES = 8  # how many candidates get that check
_CACHED_BYTES = 1 << 30
_LOOSEST_DISTANCE = 0.45  # Two tensors never match at a larger distance.
_RESCALING_PENALTY = 0.1  # Arrays that differ only by a common factor have this distance.
_FEW_VALUES = 12  # With fewer distinct values than this, a likeness can be chance unless it is very close.
_CLOSE_DISTANCE = 1e-3  # the distance that counts as very close
_FINGERPRINT_DISTANCE = 0.05  # Eight projections are this close by chance about once in 1e9 tries.


class TensorMatch(NamedTuple):
    """A tensor of run A that is similar to a tensor of run B."""

    a: RunTensor
    b: RunTensor
    layout: Layout
    distance: float
    is_beyond_chance: bool = True  # False if the tensors have so few values that they could be alike by chance


class TensorValues:
    """Reads tensors' values and fingerprints, and caches them. It drops the values that were used longest ago."""

    def __init__(self) -> None:
        self._arrays: OrderedDict[RunTensor, Array] = OrderedDict()
        self._bytes = 0
        self.fingerprint = cache(_read_fingerprint)

    def read(self, tensor: RunTensor) -> Array:
        """Return the tensor's values in row-major order, as a flat array."""
        if tensor in self._arrays:
            self._arrays.move_to_end(tensor)
            return self._arrays[tensor]
        values: Array
        if tensor.is_sum_over_ranks:
            values = np.sum([self.read(term).astype(np.float64) for term in tensor.summed_tensors], axis=0)
        else:
            values = tensor.operand.read().reshape(-1)
        self._arrays[tensor] = values
        self._bytes += values.nbytes
        while self._bytes > _CACHED_BYTES and len(self._arrays) > 2:
            self._bytes -= self._arrays.popitem(last=False)[1].nbytes
        return values


class TensorMatcher:
    """Finds the tensors of run A that are similar to a given tensor of run B."""

    def __init__(self) -> None:
        self.values = TensorValues()
        self.tries = 0  # how many pairs of tensors have been looked at

    def find_matches(self, candidates: list[RunTensor], b: RunTensor, cut_count: int) -> list[TensorMatch]:
        """Return the candidates that are similar to `b` in a layout with this many cuts, each in its best layout."""
        self.tries += len(candidates)
        with_values = [a for a in candidates if a.has_values and b.has_values]
        matches = [self._check(a, b, layout) for a, layout in self._screen(with_values, b, cut_count)]
        if cut_count == NO_CUT:
            without_values = [
                a for a in candidates if not (a.has_values and b.has_values) and a.element_count == b.element_count
            ]
            matches += [self._match_fingerprints(a, b) for a in without_values]
        return [match for match in matches if match is not None]

    def measure(self, a: RunTensor, b: RunTensor, layout: Layout) -> TensorMatch:
        """Return the two tensors as a match in this layout, however different they are."""
        if not (a.has_values and b.has_values):
            return self._match_fingerprints(a, b) or TensorMatch(a, b, layout, UNRELATED_DISTANCE)
        return TensorMatch(a, b, layout, _careful_distance(*self._sample(a, b, layout)))

    def _screen(self, candidates: list[RunTensor], b: RunTensor, cut_count: int) -> list[tuple[RunTensor, Layout]]:
        """Return the few most promising candidates with their layouts, judged by a small sample of each."""
        tables = [(a, table) for a in candidates if (table := _sample_table(a.shape, b.shape, cut_count))]
        if not tables:
            return []
        values_b = self.values.read(b)
        samples_a = np.concatenate([_as_real(self.values.read(a)[table.indices_a]) for a, table in tables])
        samples_b = _as_real(values_b[np.concatenate([table.indices_b for _, table in tables])])
        distances = _screening_distances(_without_masks(samples_a), _without_masks(samples_b))
        ranked = []
        start = 0
        for a, table in tables:
            layout_distances = distances[start : start + len(table.layouts)]
            best = int(layout_distances.argmin())
            ranked.append((float(layout_distances[best]), a, table.layouts[best]))
            start += len(table.layouts)
        ranked.sort(key=lambda entry: entry[0])
        # Without cuts, `b` can stand for only one tensor, so candidates that are far behind the best need no check.
        limit = min(4 * ranked[0][0] + 1e-6, UNRELATED_DISTANCE) if cut_count == NO_CUT else UNRELATED_DISTANCE
        return [(a, layout) for distance, a, layout in ranked[:_CHECKED_CANDIDATES] if distance <= limit]

    def _check(self, a: RunTensor, b: RunTensor, layout: Layout) -> TensorMatch | None:
        """Return the match, or None if the values could be this alike by chance. Constants and masks never match."""
        sample_a, sample_b = self._sample(a, b, layout)
        distinct = np.unique(sample_a)
        is_constant = len(distinct) <= 2 and (len(sample_a) > 2 or set(distinct) <= {0, 1})
        if is_constant:
            return None
        distance = _careful_distance(sample_a, sample_b)
        if len(distinct) >= _FEW_VALUES:
            limit = min(UNRELATED_DISTANCE * (1 - 3 / math.sqrt(len(distinct))), _LOOSEST_DISTANCE)
            return TensorMatch(a, b, layout, distance) if distance < limit else None
        if distance < _CLOSE_DISTANCE and len(distinct) >= _FEW_VALUES // 2 and a.is_float:
            return TensorMatch(a, b, layout, distance)
        is_whole = not (layout.a.cuts or layout.b.cuts)
        limit = _close_distance(a, b)
        return TensorMatch(a, b, layout, distance, is_beyond_chance=False) if is_whole and distance <= limit else None

    def _sample(self, a: RunTensor, b: RunTensor, layout: Layout) -> tuple[Array, Array]:
        sample_a = self.values.read(a)[_sample_indices(layout.a, _CHECKED_ELEMENTS)]
        sample_b = self.values.read(b)[_sample_indices(layout.b, _CHECKED_ELEMENTS)]
        return _without_masks(_as_real(sample_a)), _without_masks(_as_real(sample_b))

    def _match_fingerprints(self, a: RunTensor, b: RunTensor) -> TensorMatch | None:
        """Return a match if the fingerprints are close. Fingerprints cannot recognise a transpose or a slice."""
        fingerprint_a = self.values.fingerprint(a)
        fingerprint_b = self.values.fingerprint(b)
        if fingerprint_a is None or fingerprint_b is None or a.element_count != b.element_count:
            return None
        if shows_at_most_two_values(fingerprint_a, a.element_count):
            return None
        squares_around_mean = fingerprint_a.projected_norm**2 - a.element_count * fingerprint_a.mean**2
        spread = math.sqrt(squares_around_mean) if squares_around_mean > 0 else fingerprint_a.norm
        distance = UNRELATED_DISTANCE * fingerprint_a.distance_to(fingerprint_b) / spread
        has_many_values = a.element_count >= _FEW_VALUES
        if distance > (_FINGERPRINT_DISTANCE if has_many_values else _close_distance(a, b)):
            return None
        return TensorMatch(a, b, reshape_layout(a.shape, b.shape), distance, has_many_values)


def _read_fingerprint(tensor: RunTensor) -> ValueFingerprint | None:
    return None if tensor.is_sum_over_ranks else fingerprint_of(tensor.operand)


def shows_at_most_two_values(fingerprint: ValueFingerprint, count: int) -> bool:
    """Return whether a fingerprint shows that each of `count` values is the minimum or the maximum, as in a mask."""
    low = fingerprint.min
    high = fingerprint.max
    if not fingerprint.projected_norm:
        return True
    squares = count * (fingerprint.mean * (low + high) - low * high)  # the sum of squares if that is so
    return count > 2 and math.isclose(squares, fingerprint.norm**2, rel_tol=1e-4)


def _close_distance(a: RunTensor, b: RunTensor) -> float:
    """Return the distance within which two tensors of only a few values count as alike."""
    if not (a.is_float and b.is_float):
        return 0.0
    has_half_precision = {a.coarsest_dtype_so_far, b.coarsest_dtype_so_far} - {"float32", "float64"}
    return 0.03 if has_half_precision else _CLOSE_DISTANCE


class _SampleTable(NamedTuple):
    """For each layout of two shapes, a row with the flat indices of the sampled elements in each tensor."""

    layouts: list[Layout]
    indices_a: Array
    indices_b: Array


@lru_cache(2048)
def _sample_table(shape_a: Shape, shape_b: Shape, cut_count: int) -> _SampleTable | None:
    layouts = list_layouts(shape_a, shape_b, cut_count)
    if cut_count != NO_CUT:
        layouts = [layout for layout in layouts if layout.a.size >= _FEW_VALUES // 2]
    if not layouts:
        return None
    indices_a = [np.resize(_sample_indices(layout.a, _SCREENED_ELEMENTS), _SCREENED_ELEMENTS) for layout in layouts]
    indices_b = [np.resize(_sample_indices(layout.b, _SCREENED_ELEMENTS), _SCREENED_ELEMENTS) for layout in layouts]
    return _SampleTable(layouts, np.stack(indices_a), np.stack(indices_b))


@lru_cache(4096)
def _sample_indices(region: Region, most: int) -> Array:
    """Return the flat indices, in the whole tensor, of up to `most` elements of the region.

    Regions of the same size are sampled at the same places, so that their samples can be compared.
    """
    positions = _sample_positions(region.size, most)
    strides = row_major_strides(region.shape)
    cut_shape = region.cut_shape
    indices = np.full(len(positions), sum(cut.start * strides[cut.axis] for cut in region.cuts))
    for axis in reversed(region.order or range(len(cut_shape))):
        positions, coordinates = np.divmod(positions, cut_shape[axis])
        indices += coordinates * strides[axis]
    return indices


@lru_cache(1024)
def _sample_positions(count: int, most: int) -> Array:
    return np.arange(count) if count <= most else np.random.default_rng(0).choice(count, most, replace=False)


def _as_real(values: Array) -> Array:
    """Return the values as float64. A complex value becomes the sum of its two parts."""
    if np.iscomplexobj(values):
        values = values.real + values.imag
    return values.astype(np.float64)


def _without_masks(values: Array) -> Array:
    """Return the values with 0 for NaN, Inf, and the hugely negative numbers that masks have."""
    return np.where((values > -MASK_MAGNITUDE) & (values < 1e100), values, 0)


def _screening_distances(a: Array, b: Array) -> Array:
    """Return a quick distance of each row of `a` from the same row of `b`. Rows of zeros get `_LOOSEST_DISTANCE`."""
    centred_a = a - a.mean(axis=1, keepdims=True)
    centred_b = b - b.mean(axis=1, keepdims=True)
    spread_a = np.abs(centred_a).sum(axis=1, keepdims=True)
    spread_b = np.abs(centred_b).sum(axis=1, keepdims=True)
    with np.errstate(all="ignore"):
        plain = np.abs(a - b).sum(axis=1) / (spread_a + spread_b)[:, 0]
        rescaled = np.abs(centred_a / spread_a - centred_b / spread_b).sum(axis=1) / 2 + _RESCALING_PENALTY
    distances = np.fmin(plain, rescaled)
    return np.where(np.isfinite(distances), distances, _LOOSEST_DISTANCE)


def _careful_distance(a: Array, b: Array) -> float:
    """Return the distance of two samples, in which no element may count for more than a few typical ones."""
    if len(a) < _FEW_VALUES // 2:  # So few values have no meaningful spread.
        return float(np.abs(a - b).sum() / (np.abs(a).sum() + np.abs(b).sum() or 1))
    centred = np.abs(a - a.sum() / len(a)) + np.abs(b - b.sum() / len(b))
    weights = 1 / (centred + 2 * centred.sum() / len(a) + 1e-300)
    plain = float(np.abs(a - b) @ weights / (centred @ weights or 1))
    if plain <= _RESCALING_PENALTY or not (a.std() and b.std()):
        return plain
    unit_a = (a - a.mean()) / np.abs(a - a.mean()).mean()
    unit_b = (b - b.mean()) / np.abs(b - b.mean()).mean()
    rescaled = np.abs(unit_a - unit_b) @ weights / ((np.abs(unit_a) + np.abs(unit_b)) @ weights)
    return min(plain, float(rescaled) + _RESCALING_PENALTY)
