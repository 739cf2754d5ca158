"""Choosing among recorded calls with `--steps`, `--modules` and `--ranks`, and reporting the entries that match none.

A step is one turn of the program's main loop, a module is a layer of its model, and a rank is one of its processes. The
*scope* is what the three options choose together. An *entry* is one item of an option's list, such as `150-152`.
"""

from collections.abc import Iterator

from optrace.model.scope import ChosenCalls
from optrace.model.scope.modules import suggest_modules
from optrace.model.scope.numbers import NumberChoice, NumberKind, format_numbers

_LONGEST_LIST = 60  # A message shortens a list of numbers that has more characters than this.


class ScopeFilter:
    """Tells which calls a scope chooses, and remembers every step, module and rank that it was asked about."""

    def __init__(self, scope: ChosenCalls) -> None:
        self.scope = scope
        self._is_step_chosen: dict[int, bool] = {}
        self._is_module_chosen: dict[str, bool] = {}
        self._is_rank_chosen: dict[int, bool] = {}

    def is_chosen(self, step: int, module: str, rank: int) -> bool:
        """Return whether a call that was made in this step, module and rank is chosen."""
        if step not in self._is_step_chosen:
            self._is_step_chosen[step] = step in self.scope.steps
        if module not in self._is_module_chosen:
            self._is_module_chosen[module] = module in self.scope.modules
        if rank not in self._is_rank_chosen:
            self._is_rank_chosen[rank] = rank in self.scope.ranks
        return self._is_step_chosen[step] and self._is_module_chosen[module] and self._is_rank_chosen[rank]

    def add_seen(self, other: "ScopeFilter") -> None:
        """Also remember the steps, modules and ranks that another filter of the same scope was asked about."""
        self._is_step_chosen |= other._is_step_chosen
        self._is_module_chosen |= other._is_module_chosen
        self._is_rank_chosen |= other._is_rank_chosen

    def describe_unmatched(self) -> Iterator[str]:
        """Yield a message for each entry of the scope that matches no call that `is_chosen` was asked about."""
        yield from _describe_unmatched_numbers(self.scope.steps, "step", set(self._is_step_chosen))
        modules = list(self._is_module_chosen)
        for entry in self.scope.modules.unmatched(modules):
            yield f"the --modules entry {str(entry)!r} matches no recorded call{suggest_modules(entry, modules)}"
        yield from _describe_unmatched_numbers(self.scope.ranks, "rank", set(self._is_rank_chosen))


def _describe_unmatched_numbers(choice: NumberChoice, kind: NumberKind, recorded: set[int]) -> Iterator[str]:
    listing = format_numbers(recorded)
    if len(listing) > _LONGEST_LIST:
        listing = f"some of {min(recorded)}-{max(recorded)}"
    hint = f" (the recorded {kind}s: {listing})" if recorded else ""
    for entry in choice.unmatched(recorded):
        yield f"--{kind}s {entry} matches no recorded call{hint}"
