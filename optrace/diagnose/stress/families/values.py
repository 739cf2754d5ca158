"""The stress test `values`: small, offset and large floats, other masks and indices, and other scalar arguments.

A *variant* is a copy of a recorded call with other sizes, layouts or values. An *attempt* (`VariantToTry`) is a variant
to judge the kernel on. It has a text that says what is unusual about it. A generator of attempts yields None after a
step that gave no attempt, so that other generators get a turn. `base` is the variant from which attempts are derived,
and on which the kernel passes.

`call` is the recorded call with what is known about it, such as which inputs are valid. `call.valid_inputs` has the
`floats`, the `indices` and the `masks` among the inputs, by name. A *mask* is an input with two values that switch
things on and off. *Fresh* floats are random ones of the recorded magnitude.
"""

from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import numpy as np
from numpy.random import Generator

from optrace.diagnose.stress.attempt import Attempts, VariantToTry, round_robin
from optrace.diagnose.stress.families.scalars import scalar_attempts
from optrace.diagnose.stress.families.wraparound import wraparound_attempts
from optrace.diagnose.stress.stressed_call import StressedCall
from optrace.diagnose.stress.valid_inputs.arrays import as_double, root_mean_square
from optrace.diagnose.stress.valid_inputs.call import ValidInputs
from optrace.diagnose.stress.valid_inputs.indices import IndexStyle, ValidIndices
from optrace.diagnose.variants.variant import Variant
from optrace.model.dtypes import DTYPES
from optrace.model.elements import Array

_MOST_INPUTS = 8
_LARGEST_INT64 = 2**63 - 1
# The squares of smaller values are subnormal, and a correct kernel may round them.
_SMALLEST_MAGNITUDE_IN_FLOAT16 = 0.01
# For integers of 4 and of 8 bytes: the bits of a value that a float32, or an int32, just cannot hold exactly.
_LARGE_INTEGER_BITS = {4: 25, 8: 33}


class FloatPattern(NamedTuple):
    """A way to make unusual floats. `make` takes standard normal values, and the magnitude of the recorded ones."""

    words: str  # the text for the report, with `{}` in place of the names of the inputs
    make: Callable[[Array, float], Array]
    suits_all_at_once: bool = True  # It is false if a product of two such inputs would be far too large.
    is_small: bool = False


def _with_outlier(normal: Array, position: int) -> Array:
    values = normal.copy()
    values.flat[position] = 1000 * np.sign(values.flat[position].real)
    return values


def _ramp(normal: Array, axis: int) -> Array:
    """Return values that rise from -1 to 1 along an axis, in a shape that broadcasts to that of `normal`."""
    if not normal.ndim:
        return np.zeros(())
    shape = [1] * normal.ndim
    shape[axis] = normal.shape[axis]
    return np.linspace(-1, 1, normal.shape[axis]).reshape(shape)


def _with_zero_rows(normal: Array) -> Array:
    values = np.atleast_1d(normal).copy()
    values[::2] = 0
    return values.reshape(normal.shape)


FRESH_VALUES = FloatPattern("fresh values in {}", lambda normal, magnitude: magnitude * normal)
LARGER_VALUES = FloatPattern("values of about 10 in {}", lambda normal, _: 10 * normal)
LARGE_VALUES = FloatPattern("values of about 100 in {}", lambda normal, _: 100 * normal)
_PATTERNS = (
    FRESH_VALUES,
    LARGE_VALUES,
    FloatPattern("values near 1,000 in {}", lambda normal, _: 1000 + normal, suits_all_at_once=False),
    FloatPattern("values of about 0.001 in {}", lambda normal, _: 1e-3 * normal, is_small=True),
    FloatPattern("only negative values in {}", lambda normal, magnitude: -magnitude * (np.abs(normal) + 0.1)),
    FloatPattern("rows of zeros in {}", lambda normal, magnitude: magnitude * _with_zero_rows(normal)),
    FloatPattern("only positive values in {}", lambda normal, magnitude: magnitude * (np.abs(normal) + 0.1)),
    FloatPattern("values near -200 in {}", lambda normal, _: normal - 200, suits_all_at_once=False),
    LARGER_VALUES,
    FloatPattern("many equal values in {}", lambda normal, magnitude: magnitude * np.round(normal)),
    FloatPattern("values of about 0.00001 in {}", lambda normal, _: 1e-5 * normal, is_small=True),
    FloatPattern("values of about 10,000 in {}", lambda normal, _: 1e4 * normal, suits_all_at_once=False),
    FloatPattern("values that rise along the rows of {}", lambda normal, _: normal + 100 * _ramp(normal, -1)),
    FloatPattern("values that fall along the rows of {}", lambda normal, _: normal - 100 * _ramp(normal, -1)),
    FloatPattern("rows of very different sizes in {}", lambda normal, _: normal * 100 ** _ramp(normal, 0)),
    FloatPattern("an outlier at the end of {}", lambda normal, magnitude: magnitude * _with_outlier(normal, -1)),
    FloatPattern("an outlier at the start of {}", lambda normal, magnitude: magnitude * _with_outlier(normal, 0)),
    FloatPattern("values near -30,000 in {}", lambda normal, _: 30 * normal - 3e4, suits_all_at_once=False),
    FloatPattern("values near 30 in {}", lambda normal, _: normal + 30),
    FloatPattern("values of about 1 in {}", lambda normal, _: normal),
    FloatPattern("only zeros in {}", lambda normal, _: 0 * normal),
)

# The ways to draw new indices, each with its text for the report.
_INDEX_WORDS: dict[IndexStyle, str] = {
    "repeated": "repeated integers in {}",
    "both ends": "the lowest and the highest integers in {}",
    "uniform": "other integers in {}",
    "padding": "negative integers that stand for none in {}",
    "highest": "the highest integers in {}",
    "lowest": "the lowest integers in {}",
}
_INDEX_STYLES: tuple[IndexStyle, ...] = (*_INDEX_WORDS, "repeated", "uniform", "uniform")


def attempts(call: StressedCall, generator: Generator) -> Attempts:
    """Yield the call with other values."""
    call.raise_if_values_are_fixed()
    with_fresh_floats = call.valid_inputs.with_fresh_floats(call.small_variant, np.random.default_rng(0))
    more = (scalar_attempts(call, generator), wraparound_attempts(call, with_fresh_floats))
    yield from _attempts_on(call, call.small_variant, generator, *more)
    # The same values are then tried at other sizes. None stands for sizes at which the kernel does not pass anyway.
    for base in call.other_passing_variants():
        yield from _attempts_on(call, base, generator) if base else [None]


def _attempts_on(call: StressedCall, base: Variant, generator: Generator, *more: Attempts) -> Attempts:
    """Return the attempts with other values in one variant, taken in turn with the attempts of `more` sources."""
    # Zeros among the floats would hide which indices and masks the kernel follows.
    fresh = call.valid_inputs.with_fresh_floats(base, generator)
    sources = [
        float_attempts(call, base, _PATTERNS, generator),
        index_attempts(call, fresh, generator),
        _mask_attempts(call, fresh, generator),
        _integer_attempts(call, base, generator),
        *more,
    ]
    return round_robin(sources)


def float_attempts(
    call: StressedCall, base: Variant, patterns: Iterable[FloatPattern], generator: Generator
) -> Attempts:
    """Yield the variant with each pattern in each float input, and in all of them at once."""
    names = [name for name in call.valid_inputs.floats if base.values[name].size]
    for pattern in patterns:
        # `typical_result_magnitude` is 0 if the reference has no float results. Small values are then left out. With
        # integer results such as bins, rounding could rightly move a tiny value into either bin.
        if pattern.is_small and not call.runner.setup.typical_result_magnitude:
            continue
        for chosen in (chosen for chosen in _each_and_all(names) if len(chosen) == 1 or pattern.suits_all_at_once):
            values = {name: _draw_floats(call, base, name, pattern, generator) for name in chosen}
            # If the inputs are smaller than usual, the typical result is taken to be smaller by the same factor.
            shrinkage = min(
                root_mean_square(values[name]) / call.valid_inputs.floats[name].typical_magnitude for name in chosen
            )
            typical_result_magnitude = call.runner.setup.typical_result_magnitude * min(shrinkage, 1)
            # Errors that are within the rounding of a result of `typical_result_magnitude` do not count.
            yield VariantToTry(
                base.with_values(values),
                pattern.words.format(" and ".join(chosen)),
                typical_result_magnitude=typical_result_magnitude,
            )


def _draw_floats(call: StressedCall, base: Variant, name: str, pattern: FloatPattern, generator: Generator) -> Array:
    floats = call.valid_inputs.floats[name]
    normal = floats.draw_normal(base.shapes[name], generator)
    if pattern.is_small and DTYPES[base.layouts[name].dtype].smallest_normal >= DTYPES["float16"].smallest_normal:
        # `make_valid` changes values so that they keep what the op may rely on, such as their sign.
        return floats.make_valid(_SMALLEST_MAGNITUDE_IN_FLOAT16 * normal)
    return floats.make_valid(pattern.make(normal, floats.typical_magnitude))


def index_attempts(call: StressedCall, base: Variant, generator: Generator) -> Attempts:
    """Yield the variant with its indices, lengths and offsets drawn in each style."""
    valid_inputs = call.valid_inputs
    for style in _INDEX_STYLES:
        names = [
            name
            for name, indices in valid_inputs.indices.items()
            if name not in valid_inputs.unchangeable_inputs and _suits(style, indices)
        ]
        for chosen in _each_and_all(names):
            if variant := valid_inputs.with_new_indices(base, generator, dict.fromkeys(chosen, style)):
                yield VariantToTry(variant, _INDEX_WORDS[style].format(" and ".join(chosen)))


def _suits(style: IndexStyle, indices: ValidIndices) -> bool:
    """Return whether this way of drawing gives valid and new values for an input of indices."""
    if indices.is_permutation:  # It has the same integers in every style.
        return style == "uniform"
    if style == "repeated":
        # An input with `segmented_sizes` has offsets or counts of segments. A repeated offset is valid: it means that a
        # segment is empty.
        return indices.may_repeat or bool(indices.segmented_sizes) or not indices.was_recorded_distinct
    # `padding_index` is negative if the op has an index that stands for "no element".
    return style != "padding" or indices.padding_index < 0


def _each_and_all(names: list[str]) -> list[list[str]]:
    """Return each of the first few names alone, and then all of them together if there are several."""
    alone = [[name] for name in names[:_MOST_INPUTS]]
    return [*alone, names] if len(names) > 1 else alone


def _mask_attempts(call: StressedCall, base: Variant, generator: Generator) -> Attempts:
    """Yield other patterns in each mask, and in each float input that hides elements with a value like -inf."""
    for name, choices in call.valid_inputs.masks.items():  # The choices are the values that the mask may hold.
        for words, is_first_choice in _mask_patterns(base.shapes[name], generator):
            for first, second in ((choices[0], choices[-1]), (choices[-1], choices[0])):
                values = np.where(is_first_choice, first, second).astype(base.values[name].dtype)
                yield VariantToTry(base.with_values({name: values}), f"{first} in {words} of {name}")
    for name, floats in call.valid_inputs.floats.items():  # `mask_value` is that value, or None if there is none.
        patterns = _mask_patterns(base.shapes[name], generator) if floats.mask_value else ()
        for words, is_masked in patterns:
            values = floats.make_valid(np.where(is_masked, floats.mask_value or 0, as_double(base.values[name])))
            yield VariantToTry(base.with_values({name: values}), f"{floats.mask_value:g} in {words} of {name}")


def _mask_patterns(shape: tuple[int, ...], generator: Generator) -> Iterator[tuple[str, Array]]:
    """Yield patterns for a mask: words for each, and flags that say where the mask takes one of its two values."""
    everywhere = np.ones(shape, bool)
    yield "random places", generator.random(shape) < 0.5
    yield "the first three quarters of each row", everywhere & (_ramp(everywhere, -1) < 0.5)
    yield "every other row", _with_zero_rows(everywhere)
    yield "all", everywhere


def _integer_attempts(call: StressedCall, base: Variant, generator: Generator) -> Attempts:
    """Yield the variant with extreme values in the integers that are data, and not indices."""
    ranges = {name: _widest_range(call.valid_inputs, name) for name in call.valid_inputs.non_index_integers}
    highest = {name: (high, high) for name, (_, high) in ranges.items()}
    lowest = {name: (low, low) for name, (low, _) in ranges.items()}
    for limits in (ranges, highest, lowest):
        for chosen in _each_and_all(list(ranges)):
            drawn = {name: generator.integers(*limits[name], base.shapes[name], endpoint=True) for name in chosen}
            values = {name: np.asarray(drawn[name]).astype(base.values[name].dtype) for name in chosen}
            low, high = limits[chosen[0]]
            words = f"only {low:,}" if low == high else f"integers from {low:,} to {high:,}"
            yield VariantToTry(base.with_values(values), f"{words} in {' and '.join(chosen)}")


def _widest_range(valid_inputs: ValidInputs, name: str) -> tuple[int, int]:
    """Return the lowest and the highest integer to try in an input.

    If the recorded values fill a number of bits exactly, as 0 to 15 does, the new ones stay within that range.
    """
    recorded, dtype = valid_inputs.recorded_call.values[name], DTYPES[valid_inputs.recorded_call.layouts[name].dtype]
    low, high = (min(int(end), _LARGEST_INT64) for end in (recorded.min(), recorded.max()))
    fills_its_bits = high > 0 and (high + 1).bit_count() == 1 and low in (0, -high, -high - 1)
    value_bits = _LARGE_INTEGER_BITS.get(dtype.size, dtype.bits - 1 if dtype.kind == "int" else dtype.bits)
    # Arithmetic integers are ones that the op only computes with, so they may take any sign and size.
    is_arithmetic = name in valid_inputs.arithmetic_integers
    may_be_counts = low >= 0 and dtype.size >= 4 and not is_arithmetic
    if fills_its_bits or may_be_counts or high >= 2**value_bits:
        return low, high
    may_be_negative = low < 0 or (is_arithmetic and dtype.kind == "int")
    return (-(2**value_bits) if may_be_negative else 0), 2**value_bits - 1
