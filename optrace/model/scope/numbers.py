"""A choice of steps or ranks, as in `--steps 150-152,900` or `--ranks 0`.

A step is one turn of the program's main loop, and a rank is one of its processes. A choice is a list of entries. Each
is a number, a range that includes both of its ends, or a range with no end.
"""

import operator
import re
from collections.abc import Iterable
from typing import Literal, NamedTuple, TypeAlias

from optrace.model.errors import UsageError

NumbersLike: TypeAlias = str | int | Iterable[int] | None
NumberKind: TypeAlias = Literal["step", "rank"]

SIGNAL_ENTRY = "signal"  # a special entry of `--steps`, which records the next step whenever the program gets SIGUSR2

_DASH = re.compile(r"\s*[-\N{HYPHEN}-\N{EM DASH}\N{MINUS SIGN}]\s*")  # Pasted text may have a typographic dash.
_SEPARATOR = re.compile(r"[,;\s]+")
# A leading zero is refused, so that "1,000" is not read as two steps.
_RANGE = re.compile(r"(?P<first>0|[1-9][0-9]{0,17})(?P<dash>-(?P<last>0|[1-9][0-9]{0,17})?)?")
_EXAMPLES = {"step": "150-152,900 or 900-", "rank": "0 or 0,4-7"}


class NumberRange(NamedTuple):
    """One entry of a choice: the numbers from `first` to `last`, both included."""

    first: int
    last: int | None  # None if the range has no end

    def has(self, number: int) -> bool:
        return self.first <= number and (self.last is None or number <= self.last)

    def __str__(self) -> str:
        if self.last is None:
            return f"{self.first}-"
        return str(self.first) if self.last == self.first else f"{self.first}-{self.last}"


class NumberChoice:
    """A parsed choice of steps or ranks. `number in choice` tells whether the number is chosen."""

    def __init__(self, text: str | None, kind: NumberKind) -> None:
        """Parse `text`, or raise `UsageError`. A text with no entries chooses every number."""
        entries = [entry for entry in _SEPARATOR.split(_DASH.sub("-", (text or "").lower())) if entry]
        self.has_signal = kind == "step" and SIGNAL_ENTRY in entries
        if self.has_signal:
            entries = [entry for entry in entries if entry != SIGNAL_ENTRY]
        self.ranges = list(dict.fromkeys(_parse_range(entry, kind) for entry in entries))

    def __bool__(self) -> bool:
        """Return whether the choice has any entry."""
        return bool(self.ranges) or self.has_signal

    def __contains__(self, number: int) -> bool:
        return not self or any(entry.has(number) for entry in self.ranges)

    def __str__(self) -> str:
        entries = list(map(str, self.ranges))
        if self.has_signal:
            entries.append(SIGNAL_ENTRY)
        return ",".join(entries)

    def unmatched(self, numbers: Iterable[int]) -> list[NumberRange]:
        """Return the entries that have none of these numbers."""
        numbers = list(numbers)
        return [entry for entry in self.ranges if not any(map(entry.has, numbers))]


def _parse_range(text: str, kind: NumberKind) -> NumberRange:
    match = _RANGE.fullmatch(text)
    if not match:
        raise UsageError(f"{text!r} is not a {kind} or a range of {kind}s: count from 0, as in {_EXAMPLES[kind]}")
    first = int(match["first"])
    if not match["dash"]:
        return NumberRange(first, first)
    if not match["last"]:
        return NumberRange(first, None)
    last = int(match["last"])
    if last < first:
        raise UsageError(f"the range of {kind}s {text!r} is reversed: write {last}-{first}")
    return NumberRange(first, last)


def to_checked_text(numbers: NumbersLike, kind: NumberKind) -> str:
    """Check a choice that is given as a text, a number or several numbers, and return it as a text like "0-2,9".

    Raises `UsageError` if the choice is not valid.
    """
    if numbers is None or isinstance(numbers, str):
        return str(NumberChoice(numbers, kind))
    try:
        text = format_numbers(map(operator.index, numbers if isinstance(numbers, Iterable) else [numbers]))
    except TypeError:
        raise UsageError(f"{kind}s takes whole numbers, or a text such as '0-2,9', not {numbers!r}") from None
    if not text:  # An empty text would choose every number.
        raise UsageError(f"{kind}s={numbers!r} chooses no {kind}")
    return str(NumberChoice(text, kind))


def format_numbers(numbers: Iterable[int]) -> str:
    """Return the shortest choice that has exactly these numbers, such as "0-2,9"."""
    ranges: list[NumberRange] = []
    for number in sorted(set(numbers)):
        if ranges and ranges[-1].last == number - 1:
            ranges[-1] = NumberRange(ranges[-1].first, number)
        else:
            ranges.append(NumberRange(number, number))
    return ",".join(map(str, ranges))
