"""Counting the calls of each case by the module and the step in which the recorded program made them.

A *module* is a layer of a model, such as `layers.3.attn`. A *step* is one round of the program, such as one of
training. A `LoggedCall` comes from the recording's log of calls. It has the entry for the call's beginning (`begin`),
and the entry for its end (`end`) if it ended. A call's *site* is the file and line that made it.
"""

from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

from optrace.store.log.logged_call import LoggedCall, shorten_site


class CallPlace(NamedTuple):
    """A range of steps, in each of which one module made the call equally often. Even a long run needs few ranges."""

    module_index: int  # an index into `CallPlaces.modules`
    first_step: int
    last_step: int
    calls_per_step: int


class CallPlaces:
    """Where the logged calls of each case were made. Cases are named by their ids."""

    def __init__(self, calls: Iterable[LoggedCall] = ()) -> None:
        self.unfinished: set[str] = set()  # the cases with a call that never ended
        self._first_sites: dict[str, str] = {}
        self._index_by_module: dict[str, int] = {}
        # For each case, the number of its calls by the module's index and the step.
        self._counts: dict[str, dict[tuple[int, int], int]] = defaultdict(dict)
        for call in calls:
            if call.case_id is not None:
                self._add(call.case_id, call)

    def _add(self, case_id: str, call: LoggedCall) -> None:
        counts = self._counts[case_id]
        if not counts:
            self._first_sites[case_id] = shorten_site(call.begin.site)  # `file:line`, with a relative path
        module_index = self._index_by_module.setdefault(call.begin.module, len(self._index_by_module))
        module_and_step = (module_index, call.begin.step)
        counts[module_and_step] = counts.get(module_and_step, 0) + 1
        if call.end is None:
            self.unfinished.add(case_id)

    @property
    def modules(self) -> list[str]:
        """The path of each module that made a call. An empty path stands for the calls outside all modules."""
        return list(self._index_by_module)

    def first_site(self, case_id: str) -> str:
        """Return the file and line of the case's first call, or an empty text if no call of it was logged."""
        return self._first_sites.get(case_id, "")

    def count_calls(self, case_id: str) -> int:
        return sum(self._counts.get(case_id, {}).values())

    def places_of(self, case_id: str) -> list[CallPlace]:
        """Return the modules and the ranges of steps in which the case was called."""
        places: list[CallPlace] = []
        for (module_index, step), calls in sorted(self._counts.get(case_id, {}).items()):
            if places and _is_continued_by(places[-1], module_index, step, calls):
                places[-1] = places[-1]._replace(last_step=step)
            else:
                places.append(CallPlace(module_index, step, step, calls))
        return places


def _is_continued_by(place: CallPlace, module_index: int, step: int, calls: int) -> bool:
    """Return whether this is the same module's next step after the place's range, with as many calls."""
    return place.module_index == module_index and place.last_step + 1 == step and place.calls_per_step == calls
