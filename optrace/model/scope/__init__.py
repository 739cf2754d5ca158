"""A scope: the steps, modules and ranks that the user has chosen with `--steps`, `--modules` and `--ranks`.

A step is one turn of the program's main loop, a module is a layer of its model, and a rank is one of its processes.
Every program that imports optrace loads this package, so it must not import NumPy or any other large package.
"""

from dataclasses import dataclass, field
from functools import partial
from typing import Self

from optrace.model.errors import UsageError
from optrace.model.scope.modules import ModuleChoice
from optrace.model.scope.numbers import NumberChoice


@dataclass(frozen=True)
class ChosenCalls:
    """A scope: the chosen steps, modules and ranks. `ChosenCalls()` chooses every call, and its `bool` is False."""

    steps: NumberChoice = field(default_factory=partial(NumberChoice, "", "step"))
    modules: ModuleChoice = field(default_factory=ModuleChoice)
    ranks: NumberChoice = field(default_factory=partial(NumberChoice, "", "rank"))

    @classmethod
    def parse(cls, steps: str | None, modules: str | None, ranks: str | None) -> Self:
        """Return the scope for the options of a command that reads a recording. Raises `UsageError`."""
        scope = cls(NumberChoice(steps, "step"), ModuleChoice(modules), NumberChoice(ranks, "rank"))
        # `has_signal` is true for `--steps signal`, which asks a running program to record the step after each SIGUSR2.
        if scope.steps.has_signal:
            raise UsageError("--steps signal is for recording; to choose among the recorded steps, give their numbers")
        return scope

    def __bool__(self) -> bool:
        return bool(self.steps or self.modules or self.ranks)

    def __str__(self) -> str:
        """Return the options that choose this scope, such as "--steps 3 --ranks 0"."""
        return format_options(str(self.steps), str(self.modules), str(self.ranks))


def format_options(steps: str, modules: str, ranks: str) -> str:
    """Return the three options with these values, as one would type them. An option with an empty value is left out."""
    texts = {"--steps": steps, "--modules": modules, "--ranks": ranks}
    return " ".join(f"{option} {_quote(text)}" for option, text in texts.items() if text)


def _quote(text: str) -> str:
    """Return the text in quotes if a shell would split or expand it."""
    return f"'{text}'" if any(character in text for character in ";*? ") else text


EVERY_CALL = ChosenCalls()
