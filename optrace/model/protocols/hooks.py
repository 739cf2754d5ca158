"""The protocols through which optrace sees a framework's op calls, and counts the program's steps.

A framework implements `Hook` in a Python entry point, such as `torch.hook`. A *hook* intercepts the framework's op
calls. A *case* is one recorded call. Its *params* are extra values that are recorded beside the call's arguments. An
`Op` has an op's name, its signature, and hints such as which arguments it writes.
"""

from collections.abc import Hashable, Mapping
from contextlib import AbstractContextManager
from types import FrameType
from typing import Any, Protocol

from optrace.model.op import Op
from optrace.model.protocols.tensors import Function


class Recorder(Protocol):
    """The object to which a hook hands the calls that it sees. optrace provides it."""

    def wants(self, op: Op) -> bool:
        """Return whether the user's settings select this op for recording.

        If they do not, and the op calls no other op, a hook may run the op directly, and not through `call`.
        """

    def call(
        self,
        op: Op,
        function: Function,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        caller: FrameType | None = None,
        module: str = "",
        params: Mapping[str, Any] | None = None,
    ) -> Any:
        """Return `function(*args, **kwargs)`, and record it as a call of `op` if the user's settings select it.

        `caller` is the frame of the user's code that made the call; only its `f_code` and `f_lineno` are read. `module`
        is the path of the model's layer that is running, such as `layers.0.mlp`. `params` are added to the params of
        this call's case.
        """


class Hook(Protocol):
    """The entry point `<framework>.hook`, which sees a framework's ops without decorators."""

    def attach(self, recorder: Recorder, everywhere: bool) -> AbstractContextManager[object]:
        """Return a context manager within which this thread's calls go to the recorder.

        With `everywhere`, so do the calls of threads that start within it.
        """


class StepListener(Protocol):
    """The object that counts a program's steps, which are the turns of its main loop. optrace provides it."""

    optimiser_steps: int  # how often `note_optimiser_step` has been called

    @property
    def counts_steps_by_module_calls(self) -> bool:
        """Whether each call of the outermost module still counts as a step.

        That ends once an optimiser or the program's calls of `optrace.step()` mark the steps.
        """

    def note_optimiser(self, key: Hashable) -> None:
        """Note that the program has an optimiser. `key` stands for the weights that it updates."""

    def note_optimiser_step(self, key: Hashable) -> None:
        """Note that the optimiser with this key has made a step, or has skipped one."""

    def note_outermost_call(self, module: object, has_parameters: bool) -> None:
        """Note that a module, which is a model or a layer, is about to run, and that no other module has called it.

        `has_parameters` says that the module has weights, unlike an activation or a loss. It is read only while
        `counts_steps_by_module_calls` is true.
        """


class StepReporting(Protocol):
    """Optional methods of a `Hook`, with which optrace records only the steps and layers that the user chose.

    The user chooses them with `--steps` and `--modules`.
    """

    def report_steps(self, listener: StepListener) -> None:
        """Report optimisers and outermost modules to the listener while optrace records.

        This must also work if the hook is not attached.
        """

    def switch(self, is_on: bool) -> None:
        """Send this thread's ops to the attached hook if `is_on`. Otherwise let them bypass the hook."""

    def unhooked_threads(self) -> list[int]:
        """Return the ids of the running threads whose ops bypass the attached hook."""

    def running_module(self, caller: FrameType | None) -> str:
        """Return the path of the layer inside which this frame calls an `@optrace.op` function, or "" if none."""
