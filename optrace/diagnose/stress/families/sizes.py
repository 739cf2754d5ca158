"""The stress test `sizes`: empty, odd and prime sizes, either side of powers of two, and far larger ones.

A *variant* is a copy of a recorded call with other sizes. An *attempt* (`VariantToTry`) is a variant to judge the
kernel on. When a generator is resumed after yielding an attempt, that attempt has its verdict. A *dimension* is a set
of sizes that have to change together, and its *length* is their common value. `round_up_length` rounds a length up to
one that the dimension can have.

`call` is the recorded call with what is known about it, such as which inputs are valid. `call.small_variant` is a small
variant on which the kernel passes. Its lengths are the *base* lengths.
"""

import math
from collections.abc import Generator as PythonGenerator
from collections.abc import Iterable
from itertools import cycle

from numpy.random import Generator

from optrace.diagnose.stress.attempt import Attempts, NothingToTry, VariantToTry, round_robin
from optrace.diagnose.stress.stressed_call import Dimension, Lengths, StressedCall
from optrace.diagnose.variants.sizes import LARGEST_AXIS_OR_MODE
from optrace.diagnose.variants.variant import Variant

# Most kernels work on tiles: blocks of a fixed number of elements. These lengths are in the order in which they are
# likely to show a bug: a partial tile, less than one tile, one element more than whole tiles, and so on.
_FIRST_LENGTHS = (17, 1, 129, 257, 0, 3, 65, 1025, 33, 2, 256, 96, 513, 7, 100)
_LATER_LENGTHS = (
    31, 127, 255, 24, 48, 5, 9, 15, 16, 32, 63, 64, 80, 128, 192, 384, 4, 6, 8, 12, 511, 512, 768, 1000, 1024,
)  # fmt: skip
_PRIMES = (67, 37, 19, 13, 7, 5, 3)
_LONG_LENGTHS = tuple(2**exponent + 1 for exponent in range(11, 18))  # These pass the limits of 16-bit integers.
_LONGEST_LENGTHS = (2**18 + 3, 2**19 + 3, 2**20 + 3)
_MULTIPLES = (8, 16, 32, 64, 128)  # A kernel that refuses odd lengths may take multiples of one of these.
_ELEMENTS_OF_A_QUICK_CALL = 1 << 17
_ELEMENTS_OF_A_LARGE_CALL = 1 << 20
_RANDOM_ATTEMPT_COUNT = 120


def attempts(call: StressedCall, generator: Generator) -> Attempts:
    """Yield the call at other sizes."""
    call.raise_if_values_are_fixed()
    if not call.dimensions:
        raise NothingToTry("no size was found that can change")
    search = _SizeSearch(call, generator)
    dimensions = call.dimensions
    yield from search.vary_all(_PRIMES)
    yield from round_robin(search.vary(dimension, _FIRST_LENGTHS) for dimension in dimensions)
    yield from search.vary_all([1])
    yield from search.grow_all()
    yield from round_robin(search.grow(dimension, _LONG_LENGTHS) for dimension in dimensions)
    yield from round_robin(search.vary(dimension, _lengths_near(dimension.recorded_length)) for dimension in dimensions)
    later = [search.vary(dimension, _LATER_LENGTHS) for dimension in dimensions]
    yield from round_robin([search.vary_at_random(), *later])
    yield from round_robin(search.grow(dimension, _LONGEST_LENGTHS) for dimension in dimensions)


def _lengths_near(recorded: int) -> list[int]:
    return [recorded + 1, recorded - 1, 2 * recorded, 3 * recorded, recorded // 2, 4 * recorded + 1]


class _SizeSearch:
    """Makes attempts at given lengths, and learns from their verdicts which lengths the kernel takes."""

    def __init__(self, call: StressedCall, generator: Generator) -> None:
        self._call = call
        self._generator = generator
        self._base_lengths = call.lengths_in(call.small_variant)
        # The shortest length of each dimension that has passed. A length of 1 does not count, since it hides wrong
        # strides.
        self._shortest_passed = dict(self._base_lengths)
        # For each dimension, the kernel has shown that it needs the length to be a multiple of this number.
        self._needed_multiples = dict.fromkeys(call.dimensions, 1)
        self._done_growing: set[Dimension] = set()
        self._tried = {tuple(self._base_lengths.values())}

    def vary(self, dimension: Dimension, lengths: Iterable[int]) -> Attempts:
        """Yield attempts with one dimension at each of these lengths.

        If the kernel or the reference refuses a length, it is rounded up to a multiple of 8, 16 and so on, and is tried
        again.
        """
        for length in lengths:
            multiples = [multiple for multiple in _MULTIPLES if dimension.recorded_length % multiple == 0]
            for multiple in dict.fromkeys([self._needed_multiples[dimension], *multiples]):
                attempt = yield from self._attempt(
                    self._lengths_for_testing(dimension, dimension.round_up_length(length, multiple))
                )
                if attempt and attempt.has_passed and length > max(_MULTIPLES) and length % 2:
                    self._needed_multiples[dimension] = multiple
                if attempt is None or not attempt.was_refused or length < min(_MULTIPLES):
                    break

    def vary_all(self, lengths: Iterable[int]) -> Attempts:
        """Yield one attempt in which the longest dimension takes the first of these lengths, and so on."""
        by_length = sorted(self._call.dimensions, key=lambda dimension: -dimension.recorded_length)
        pairs = zip(by_length, cycle(lengths))
        yield from self._attempt({dimension: self._rounded(dimension, length) for dimension, length in pairs})

    def grow_all(self) -> Attempts:
        """Yield attempts in which all dimensions are long at once, so that there are many tiles in each direction."""
        count = len(self._call.dimensions)
        for length in (131, 263, 521):
            if length**count <= 32 * _ELEMENTS_OF_A_LARGE_CALL:
                yield from self.vary_all(range(length, length + 2 * count, 2))
        yield from self._attempt({dimension: 2 * length for dimension, length in self._base_lengths.items()})

    def grow(self, dimension: Dimension, lengths: Iterable[int]) -> Attempts:
        """Yield attempts with one dimension ever longer, until the next one might take too long."""
        for length in lengths:
            if dimension in self._done_growing:
                return
            attempt = yield from self._attempt(self._lengths_for_testing(dimension, self._rounded(dimension, length)))
            if attempt is None or not attempt.has_passed or 3 * attempt.seconds > self._call.timings.affordable_seconds:
                self._done_growing.add(dimension)

    def vary_at_random(self) -> Attempts:
        """Yield attempts in which all dimensions have random lengths, and some integer arguments too."""
        dimensions = self._call.dimensions
        for _ in range(_RANDOM_ATTEMPT_COUNT if len(dimensions) > 1 else _RANDOM_ATTEMPT_COUNT // 4):
            lengths: dict[Dimension, int] = {}
            for index in self._generator.permutation(len(dimensions)):
                room = _ELEMENTS_OF_A_QUICK_CALL // max(math.prod(lengths.values()), 1)
                lengths[dimensions[index]] = self._rounded(dimensions[index], self._random_length(room))
            yield from self._attempt(lengths, varies_arguments=True)

    def _random_length(self, longest: int) -> int:
        usual = [length for length in (*_FIRST_LENGTHS, *_LATER_LENGTHS) if 0 < length <= longest]
        if usual and self._generator.random() < 0.5:
            return int(self._generator.choice(usual))
        return round(2 ** self._generator.uniform(0, math.log2(min(max(longest, 2), max(_FIRST_LENGTHS)))))

    def _rounded(self, dimension: Dimension, length: int) -> int:
        return dimension.round_up_length(length, self._needed_multiples[dimension])

    def _lengths_for_testing(self, dimension: Dimension, length: int) -> Lengths:
        """Return lengths in which one dimension has this length. If that makes the call large, the others are short."""
        growth = length / max(self._base_lengths[dimension], 1)
        element_count = growth * self._call.small_variant.element_count
        is_large = element_count > _ELEMENTS_OF_A_QUICK_CALL or length > 2 * max(_MULTIPLES)
        return {**(self._shortest_passed if is_large else self._base_lengths), dimension: length}

    def _attempt(
        self, lengths: Lengths, varies_arguments: bool = False
    ) -> PythonGenerator[VariantToTry, None, VariantToTry | None]:
        """Yield the attempt at these lengths, if it is new and can be made. Then return it, with its verdict.

        The return value is that of the caller's `yield from`. It is None if no attempt was made.
        """
        lengths = {**self._base_lengths, **lengths}
        if tuple(lengths.values()) in self._tried:
            return None
        self._tried.add(tuple(lengths.values()))
        variant = self._call.variant_with_lengths(lengths, self._generator)
        if variant is None:
            return None
        attempt = VariantToTry(self._with_random_arguments(variant) if varies_arguments else variant)
        yield attempt
        for dimension, length in lengths.items():
            if attempt.has_passed and 1 < length < self._shortest_passed[dimension]:
                self._shortest_passed[dimension] = length
        return attempt

    def _with_random_arguments(self, variant: Variant) -> Variant:
        """Return the variant with other values for the arguments that may be lengths or positions."""
        valid_inputs = self._call.valid_inputs
        # An integer up to `LARGEST_AXIS_OR_MODE` is taken for a setting, such as an axis. An argument that belongs to a
        # dimension already changes with that dimension.
        for argument, value in valid_inputs.recorded_call.integer_arguments.items():
            # This is None if no size limits the argument.
            largest = valid_inputs.arguments.largest_valid_value(argument, variant)
            if (
                value > LARGEST_AXIS_OR_MODE
                and argument not in valid_inputs.sizes_in_dimensions
                and largest
                and largest > 1
            ):
                variant = variant.with_sizes({argument: int(self._generator.integers(1, largest + 1))})
        return variant
