"""The mask: which ops to record or to select, as in `"conv;+aten.mm;-aten.*"`."""

import re
from collections.abc import Iterable
from typing import NamedTuple, TypeAlias

from optrace.model.errors import UsageError

MaskLike: TypeAlias = str | Iterable[str] | None


class MaskEntry(NamedTuple):
    sign: str  # "", "+" or "-"
    name: str

    @property
    def is_pattern(self) -> bool:
        return "*" in self.name or "?" in self.name or self.name == "all"

    def matches(self, op: str) -> bool:
        """`aten.addmm` names each overload, such as `aten.addmm.default`."""
        spellings = (op, op.rpartition(".")[0]) if op.count(".") > 1 else (op,)
        if not self.is_pattern:
            return self.name in spellings
        pattern = re.escape(self.name).replace(r"\*", ".*").replace(r"\?", ".")
        return self.name == "all" or any(re.fullmatch(pattern, spelling) for spelling in spellings)


class MaskChoice(NamedTuple):
    """What the mask says about one op."""

    selected: bool
    with_values: bool = False
    by_name: bool = False


class Mask:
    def __init__(self, ops: MaskLike = None) -> None:
        texts = (text.strip() for text in (ops.split(";") if isinstance(ops, str) else ops or ()))
        self.entries = [_entry(text) for text in texts if text]
        self._takes_the_rest = not self.entries or any(entry.sign for entry in self.entries)

    def entry_for(self, op: str) -> MaskEntry | None:
        """The op's full name beats its family's, which beats a pattern; otherwise the first match wins."""
        matches = (entry for entry in self.entries if entry.matches(op))
        return min(matches, key=lambda entry: (entry.is_pattern, entry.name != op), default=None)

    def choose(self, op: str) -> MaskChoice:
        entry = self.entry_for(op)
        if entry is None:
            return MaskChoice(self._takes_the_rest)
        return MaskChoice(entry.sign != "-", entry.sign == "+", not entry.is_pattern)

    def __contains__(self, op: str) -> bool:
        return self.choose(op).selected

    def unmatched(self, ops: Iterable[str]) -> list[str]:
        ops = list(ops)
        return [entry.name for entry in self.entries if not any(map(entry.matches, ops))]


def _entry(text: str) -> MaskEntry:
    sign = text[0] if text[0] in "+-" else ""
    name = text.removeprefix(sign).strip()
    if not name:
        raise UsageError(f"the mask entry {text!r} names no op; write {sign}name, and put ';' between entries")
    return MaskEntry(sign, name)
