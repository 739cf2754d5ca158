"""What a log says about its scope: the steps, modules and ranks that the user chose to record.

A *step* is one turn of the program's main loop, a *module* is a layer of its model, and a *rank* is one of its
processes. The scope is part of the first line of a process's log. That line is rewritten in place, so the scope's size
must be limited. All times are nanoseconds since the epoch.
"""

from collections.abc import Iterable

import msgspec

from optrace.model.errors import UsageError
from optrace.model.scope import format_options
from optrace.model.scope.numbers import NumberChoice

ROOM_FOR_SCOPE = 768  # how many bytes of the log's first line are kept free for the scope

_MAX_CHOICE_BYTES = 150  # for each of `steps`, `modules` and `ranks`, as JSON
_MOST_RECOUNTS = 4


class StepRecount(msgspec.Struct, array_like=True):
    """A period whose calls all belong to step 0, though some were logged with later steps.

    optrace counts steps by itself until the program first calls `optrace.step()`. The count then starts again, and all
    calls before that moment belong to step 0.
    """

    start: int
    end: int
    is_chosen: bool  # whether the user chose step 0. If not, the period's calls were recorded by mistake.
    is_partial: bool  # whether step 0 was chosen, and only a part of the period was recorded


class RecordedScope(msgspec.Struct, omit_defaults=True):
    """The choices with which one process recorded. They are all empty if it recorded every step, module and rank.

    Each is the text of an option, such as "150-152,900" for `--steps`. If the process recorded several times with
    different choices, the text lists them all. A long text is cut short.
    """

    steps: str = ""
    modules: str = ""
    ranks: str = ""
    recounts: list[StepRecount] = []

    def __bool__(self) -> bool:
        return bool(self.steps or self.modules or self.ranks or self.recounts)

    def add_choices(self, steps: str, modules: str, ranks: str) -> None:
        self.steps = _merge_lists(self.steps, steps, ",")
        self.modules = _merge_lists(self.modules, modules, ";")
        self.ranks = _merge_lists(self.ranks, ranks, ",")

    def has_chosen_rank(self, rank: int) -> bool:
        """Return whether the user chose this rank. If the choice cannot be read, the rank counts as chosen."""
        try:
            return rank in NumberChoice(self.ranks, "rank")  # This parses a text such as "0,4-7".
        except UsageError:
            return True

    def describe(self) -> str:
        """Return the choices as command-line options, such as "--steps 3 --ranks 0". It may be empty."""
        options = format_options(self.steps, self.modules, self.ranks)
        if any(recount.is_partial for recount in self.recounts):
            return f"{options} (and perhaps a part of step 0)"
        return options

    def add_recount(self, recount: StepRecount) -> None:
        if len(self.recounts) < _MOST_RECOUNTS:
            self.recounts.append(recount)

    def was_recorded_by_mistake(self, time: int) -> bool:
        """Return whether a call at this time turned out to belong to step 0, which the user did not choose."""
        recount = self.recount_at(time)
        return recount is not None and not recount.is_chosen

    def recount_at(self, time: int) -> StepRecount | None:
        """Return the recount whose period has this time, if any does."""
        return next((recount for recount in self.recounts if recount.start <= time <= recount.end), None)


def merge_scopes(scopes: Iterable[RecordedScope | None]) -> RecordedScope:
    """Return one scope with the choices of all these processes."""
    merged = RecordedScope()
    for scope in filter(None, scopes):
        merged.add_choices(scope.steps, scope.modules, scope.ranks)
        merged.recounts += scope.recounts
    return merged


def _merge_lists(first: str, second: str, separator: str) -> str:
    """Merge two lists that are written as text, without repeats: "1,2" and "2,3" give "1,2,3".

    The result is cut short if it would take too much room in JSON.
    """
    entries = dict.fromkeys([*first.split(separator), *second.split(separator)])
    text = separator.join(filter(None, entries))[: _MAX_CHOICE_BYTES + 1].encode(errors="replace").decode()
    while len(msgspec.json.encode(text)) > _MAX_CHOICE_BYTES:
        text = text[:-4] + "..."
    return text
