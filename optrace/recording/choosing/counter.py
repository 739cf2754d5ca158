"""Numbering the program's steps. A step is one turn of its main loop, and the first is step 0.

Three kinds of event can end a step. The count follows the best kind that the program has shown so far: a call of
`optrace.step()`, or else a step of an optimiser, or else a repeated call of an outermost module, which is a model that
no other module has called. When a better kind first shows, all that came before turns out to belong to step 0.

The number is kept in `stack.current_step`, from where the writers of logs read it.
"""

import time
from collections.abc import Callable, Hashable
from enum import IntEnum
from weakref import WeakValueDictionary

from optrace.runtime import stack


class StepSource(IntEnum):
    """What the steps are counted by. A higher one replaces a lower one."""

    NOTHING = 0
    MODULE = 1
    OPTIMISER = 2
    PROGRAM = 3  # its calls of `optrace.step()`


class StepCounter:
    """Turns the program's events into the number of the current step."""

    def __init__(self, on_recount: Callable[[int], None]) -> None:
        """`on_recount` is called when the steps so far become step 0. It gets their start time, in nanoseconds."""
        self._on_recount = on_recount
        self.restart()

    def restart(self) -> None:
        stack.current_step = 0
        self.source = StepSource.NOTHING
        self._start_time = time.time_ns()
        self._steps_by_optimiser: dict[Hashable, int] = {}  # the number of the step that each one will end next
        self._called_modules: WeakValueDictionary[int, object] = WeakValueDictionary()  # in this step, by their ids
        self._has_seen_parameters = False

    @property
    def counted_steps(self) -> int:
        """How many steps the program has made. A module's call counts when it begins, and other events at their end."""
        return stack.current_step + 1 if self.source is StepSource.MODULE else stack.current_step

    def note_program_step(self) -> None:
        """End the step, because the program has called `optrace.step()`."""
        self._switch_to(StepSource.PROGRAM)
        stack.current_step += 1

    def note_optimiser(self, key: Hashable) -> None:
        """Note that the program has an optimiser. `key` stands for the parameters that it updates."""
        self._switch_to(StepSource.OPTIMISER)
        self._steps_by_optimiser[key] = stack.current_step

    def note_optimiser_step(self, key: Hashable) -> None:
        """End the step, unless another optimiser has done that since this one's last turn, as in a GAN."""
        self._switch_to(StepSource.OPTIMISER)
        if self.source is StepSource.OPTIMISER:
            if self._steps_by_optimiser.get(key, 0) == stack.current_step:
                stack.current_step += 1
            self._steps_by_optimiser[key] = stack.current_step

    def note_outermost_call(self, module: object, has_parameters: bool) -> None:
        """Begin a new step if this module has been called in the current one.

        So a model and the loss that follows it share a step, and so does their backward pass.
        """
        self._switch_to(StepSource.MODULE)
        if has_parameters:
            self._has_seen_parameters = True
        elif self._has_seen_parameters:  # An activation or a loss may be called several times in one step.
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
