"""The op mask: the user's list of the ops to record or to read, as in `"conv;+nn.linear;-debug.*"`.

A mask is a list of entries. Each is a name or a pattern, and may have a sign. `-` leaves the op out. `+` selects the
op, and asks that its tensors' values be recorded as well as their shapes. A pattern has the wildcards `*` or `?`, or is
the word `all`. An op that no entry matches is selected only if the mask is empty or some entry has a sign.

An op whose name has three or more dotted parts belongs to a family, which is its name without the last part. An entry
for the family covers all its members: `lib.add` matches `lib.add.scalar` and `lib.add.tensor`. A name of two parts has
no family, so `Cache` does not match the method `Cache.update`.
"""

import re
from collections.abc import Iterable
from typing import NamedTuple, TypeAlias

from optrace.model.errors import UsageError

MaskLike: TypeAlias = str | Iterable[str] | None


class MaskEntry(NamedTuple):
    """One name or pattern in a mask."""

    sign: str  # "", "+" or "-"
    name: str

    @property
    def is_pattern(self) -> bool:
        return "*" in self.name or "?" in self.name or self.name == "all"

    def matches(self, op: str) -> bool:
        """Return whether this entry matches the op's name or its family's."""
        if self.name == "all":
            return True
        names = _name_and_family(op)
        if not self.is_pattern:
            return self.name in names
        pattern = re.escape(self.name).replace(r"\*", ".*").replace(r"\?", ".")
        return any(re.fullmatch(pattern, name) for name in names)


class OpSelection(NamedTuple):
    """What the mask says about one op."""

    selected: bool
    wants_values: bool = False  # The entry that matches the op has a `+`.
    by_exact_name: bool = False  # That entry is a name, and not a pattern.


class OpMask:
    """A parsed mask. `op in mask` tells whether it selects the op."""

    def __init__(self, ops: MaskLike = None) -> None:
        """Parse `ops`, which is a list of entries, or one string with `;` between the entries."""
        if isinstance(ops, str):
            ops = ops.split(";")
        texts = [text.strip() for text in ops or ()]
        self.entries = [_parse_entry(text) for text in texts if text]
        self._selects_unlisted_ops = not self.entries or any(entry.sign for entry in self.entries)

    def entry_for(self, op: str) -> MaskEntry | None:
        """Return the entry that decides about this op, if any matches.

        An entry with the op's full name wins over one with its family's name, and that wins over a pattern. Of two
        entries of the same sort, the earlier wins.
        """
        matches = (entry for entry in self.entries if entry.matches(op))
        return min(matches, key=lambda entry: (entry.is_pattern, entry.name != op), default=None)

    def choose(self, op: str) -> OpSelection:
        """Return whether the op is selected, and how."""
        entry = self.entry_for(op)
        if entry is None:
            return OpSelection(selected=self._selects_unlisted_ops)
        return OpSelection(
            selected=entry.sign != "-", wants_values=entry.sign == "+", by_exact_name=not entry.is_pattern
        )

    def __contains__(self, op: str) -> bool:
        return self.choose(op).selected

    def unmatched(self, ops: Iterable[str]) -> list[str]:
        """Return the names of the entries that match none of these ops."""
        ops = list(ops)
        return [entry.name for entry in self.entries if not any(map(entry.matches, ops))]


def _name_and_family(op: str) -> tuple[str, ...]:
    """Return the op's name, followed by its family's if it has one."""
    family = op.rpartition(".")[0]
    return (op, family) if "." in family else (op,)


def _parse_entry(text: str) -> MaskEntry:
    sign = text[0] if text[0] in "+-" else ""
    name = text.removeprefix(sign).strip()
    if not name:
        raise UsageError(f"the mask entry {text!r} names no op; write {sign}name, and put ';' between entries")
    return MaskEntry(sign, name)
