"""Numbering the program's steps. A step is one turn of its main loop, and the first is step 0.

Three kinds of event can end a step. From best to worst, they are:
- A call of `optrace.step()`.
- An optimiser's update of the parameters.
- A second call of the same outermost module, which is a layer or model that no other layer has called.

Only the best kind that has occurred so far is counted. When a better kind first occurs, the count starts again, and all
earlier calls become part of step 0. The current number is kept in `stack.current_step`, where the writers of logs read
it.
"""

import time
from collections.abc import Callable, Hashable
from enum import IntEnum
from weakref import WeakValueDictionary

from optrace.runtime import stack


class StepSource(IntEnum):
    """The kind of event by which steps are counted. A kind with a higher value replaces one with a lower value."""

    NOTHING = 0
    MODULE = 1
    OPTIMISER = 2
    PROGRAM = 3  # the program's calls of `optrace.step()`


class StepCounter:
    """Turns the program's events into the number of the current step."""

    def __init__(self, on_recount: Callable[[int], None]) -> None:
        """`on_recount` is called just before the count starts again because of a better kind of event.

        Its argument is the time, in nanoseconds, at which the counter was last restarted.
        """
        self._on_recount = on_recount
        self.restart()

    def restart(self) -> None:
        stack.current_step = 0
        self.source = StepSource.NOTHING
        self._start_time = time.time_ns()
        # For each optimiser, the current step as of its latest update, or else as of when it was noted.
        self._steps_by_optimiser: dict[Hashable, int] = {}
        # The outermost modules that have been called in the current step, by their ids.
        self._called_modules: WeakValueDictionary[int, object] = WeakValueDictionary()
        self._has_seen_parameters = False

    @property
    def counted_steps(self) -> int:
        """How many steps the program has made.

        A module's call begins a step, so the current step is then included. The other kinds of event end a step.
        """
        return stack.current_step + 1 if self.source is StepSource.MODULE else stack.current_step

    def note_program_step(self) -> None:
        """End the step, because the program has called `optrace.step()`."""
        self._switch_to(StepSource.PROGRAM)
        stack.current_step += 1

    def note_optimiser(self, key: Hashable) -> None:
        """Note that the program has an optimiser. `key` identifies it by the parameters that it updates."""
        self._switch_to(StepSource.OPTIMISER)
        self._steps_by_optimiser[key] = stack.current_step

    def note_optimiser_step(self, key: Hashable) -> None:
        """End the step, because an optimiser has updated its parameters.

        A GAN, for example, has two optimisers that both update in each turn of the loop. So the step does not end if
        another optimiser has ended one since this optimiser's last update.
        """
        self._switch_to(StepSource.OPTIMISER)
        if self.source is StepSource.OPTIMISER:
            if self._steps_by_optimiser.get(key, 0) == stack.current_step:
                stack.current_step += 1
            self._steps_by_optimiser[key] = stack.current_step

    def note_outermost_call(self, module: object, has_parameters: bool) -> None:
        """Begin a new step if this module has already been called in the current step.

        A model and the loss module that follows it are different modules, so they and their backward pass share a step.
        """
        self._switch_to(StepSource.MODULE)
        if has_parameters:
            self._has_seen_parameters = True
        elif self._has_seen_parameters:
            # A module without parameters, such as an activation or a loss, may be called several times in one step.
            return
        if self.source is StepSource.MODULE:
            if id(module) in self._called_modules:
                self._called_modules.clear()
                stack.current_step += 1
            self._called_modules[id(module)] = module

    def _switch_to(self, source: StepSource) -> None:
        """Count by this source, from step 0 again, if it is better than the present one."""
        if source <= self.source:
            return
        if stack.current_step:
            self._on_recount(self._start_time)
        stack.current_step = 0
        self.source = source
