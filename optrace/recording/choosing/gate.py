"""Deciding whether a call lies in the scope: the steps, modules and ranks that the user has chosen to record.

A step is one turn of the program's main loop, a module is a layer of the model, and a rank is one process of a
distributed job. An entry is one item of an option's list, such as `150-152` in `--steps 150-152,900`. This file also
notes what has matched, so that the summary at exit can name the entries that matched no call.
"""

from optrace.model.scope import ChosenCalls
from optrace.model.scope.modules import forward_path
from optrace.model.scope.numbers import SIGNAL_ENTRY
from optrace.recording import identity
from optrace.recording.choosing.counter import StepSource
from optrace.recording.choosing.step_signal import step_signal
from optrace.recording.summary_data import run_summary
from optrace.runtime import stack


class ScopeGate:
    """Tells whether calls are recorded. It is "open" while this process is a chosen rank and is in a chosen step."""

    def __init__(self, scope: ChosenCalls) -> None:
        self.scope = scope
        self._is_open = False
        # Whether the gate is sure to stay closed until the next `refresh`, so that optrace can ignore all ops.
        self.is_outside_chosen_steps = False
        self._step = 0  # the current step, as of the last `refresh`
        self._step_source = StepSource.NOTHING
        self._is_step_chosen = False
        self._is_module_chosen: dict[str, bool] = {}
        run_summary.note("chosen steps", str(scope.steps))
        run_summary.note("chosen modules", str(scope.modules))
        run_summary.note("chosen ranks", str(scope.ranks))

    def refresh(self, step_source: StepSource) -> bool:
        """Open or close the gate for the current step. Return whether the caller must forget which ops it selected.

        `step_source` is the kind of event by which steps are counted, such as an optimiser's updates.

        The caller remembers for each op whether to record it. Those answers are out of date once the gate has opened or
        closed. They must also be forgotten in each new chosen step, so that the caller calls `note_selected_op` in that
        step.
        """
        was_open = self._is_open
        is_new_step = (self._step, self._step_source) != (stack.current_step, step_source)
        self._step = stack.current_step
        self._step_source = step_source
        self._is_step_chosen = self._step in self.scope.steps or self._is_step_requested_by_signal()
        self._is_open = self.is_open_now()
        # A process that has no rank yet may give itself one, as the workers of `torch.multiprocessing.spawn` do.
        self.is_outside_chosen_steps = not self._is_open and (not self._is_step_chosen or identity.has_rank())
        return self._is_open != was_open or (self._is_open and is_new_step and bool(self.scope.steps))

    def is_open_now(self) -> bool:
        """Return whether calls are recorded. The process's rank is looked up again."""
        return self._is_rank_chosen() and self._is_step_chosen

    def _is_rank_chosen(self) -> bool:
        if not self.scope.ranks:
            return True
        rank = identity.rank()
        run_summary.note("rank", str(rank))
        return rank in self.scope.ranks

    def _is_step_requested_by_signal(self) -> bool:
        """Return whether the user gave `--steps signal`, and sent SIGUSR2 during the step before this one."""
        return self.scope.steps.has_signal and step_signal.is_step_requested

    def note_selected_op(self) -> None:
        """Note which entries of `--steps` match the current step. Call this on deciding to record an op."""
        for entry in self.scope.steps.ranges:
            if entry.has(self._step):
                # If a better kind of event appears, all the steps so far become step 0. So a match in a later step
                # is valid only for the present kind. A match in step 0 is always valid, which `NOTHING` stands for.
                source = self._step_source if self._step else StepSource.NOTHING
                run_summary.note("used steps", format_step_match(str(entry), source))
        if self._is_step_requested_by_signal():
            run_summary.note("used steps", format_step_match(SIGNAL_ENTRY, StepSource.NOTHING))

    def is_module_chosen(self, module: str) -> bool:
        """Return whether the calls that are made in the module with this path are recorded."""
        if module not in self._is_module_chosen:
            self._is_module_chosen[module] = module in self.scope.modules
            # In the backward pass a module's path ends with "(backward)", and `forward_path` removes that.
            run_summary.note("called module", forward_path(module))
        return self._is_module_chosen[module]


def format_step_match(entry: str, source: StepSource) -> str:
    """Return the note that an entry of `--steps` matched a call while the steps were counted by `source`."""
    return f"{entry} by {source.name}"
