"""What a log says about its scope: the steps, modules and ranks that the user chose to record.

A step is one turn of the program's main loop. The scope is part of the first line of a process's log, which is
rewritten in place, so its size is bounded. All times are nanoseconds since the epoch.
"""

import msgspec

ROOM_FOR_SCOPE = 768  # bytes of padding in the first line

_MOST_CHOICES = 2
_LONGEST_CHOICE = 160  # bytes of JSON
_LONGEST_RANKS = 60
_MOST_RECOUNTS = 4


class StepRecount(msgspec.Struct, array_like=True):
    """A period whose calls all belong to step 0, though some were logged with later steps.

    That happens when the program first calls `optrace.step()`, after its steps were counted in another way.
    """

    start: int
    end: int
    is_chosen: bool  # whether the user chose step 0. If not, the period's calls were recorded by mistake.
    is_partial: bool  # whether step 0 was chosen, and only a part of the period was recorded


class RecordedScope(msgspec.Struct, omit_defaults=True):
    """The choices with which one process recorded. They are all empty if it recorded every step, module and rank."""

    choices: list[str] = []  # for the user to read, such as "--steps 3 --ranks 0". Each `capture` block may add one.
    ranks: str = ""  # the chosen ranks, as in "0,4-7"
    recounts: list[StepRecount] = []

    def __bool__(self) -> bool:
        return bool(self.choices or self.recounts)

    def add_choice(self, options: str, ranks: str) -> None:
        options = _shorten(options)
        if options not in self.choices and len(self.choices) < _MOST_CHOICES:
            self.choices.append(options)
        elif options not in self.choices and "others" not in self.choices:
            self.choices.append("others")
        if ranks and len(ranks) <= _LONGEST_RANKS:
            self.ranks = ranks

    def add_recount(self, recount: StepRecount) -> None:
        if len(self.recounts) < _MOST_RECOUNTS:
            self.recounts.append(recount)

    def recount_at(self, time: int) -> StepRecount | None:
        """Return the recount whose period has this time, if any does."""
        return next((recount for recount in self.recounts if recount.start <= time <= recount.end), None)


def _shorten(text: str) -> str:
    """Return a text, or its start, that takes a bounded room in JSON."""
    text = text[: _LONGEST_CHOICE + 1].encode(errors="replace").decode()
    while len(msgspec.json.encode(text)) > _LONGEST_CHOICE:
        text = text[:-4] + "..."
    return text
