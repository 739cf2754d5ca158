"""The base class of interceptors: objects that get the program's calls, and may replace the function that a call runs.

`optrace watch` is an interceptor. An interceptor differs from an observer, which only writes calls down, and which gets
a full description of each. An interceptor gets just the function and its arguments, so no time is spent on a
description that it does not need. This module loads only the standard library.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from types import FrameType
from typing import Any, Protocol

from optrace.model.op import Op
from optrace.recording.settings import Settings


class Interception(Protocol):
    """An interceptor's state for one running call."""

    @property
    def function(self) -> Callable[..., Any]:
        """The function that is run in place of the op's function, with the same arguments."""

    def end(self, result: Any, raised: BaseException | None, /) -> Any:
        """Handle the call's result or exception, and return the result for the program."""


class CallInterceptor(ABC):
    """An object that gets every call that the user's settings select, including the calls inside other calls.

    Several threads may use one interceptor at once. Ops that the interceptor itself calls are neither recorded nor
    intercepted. Its methods, and those of an `Interception`, must catch their own exceptions.
    """

    @abstractmethod
    def begin(
        self,
        op: Op,
        function: Callable[..., Any],
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        params: Mapping[str, Any] | None,
        caller: FrameType | None,
        module: str,
        settings: Settings,
    ) -> Interception | None:
        """Handle a call before it runs. Return None to let it run unchanged, and not be told of its end.

        `params` are named values that describe the call, but are not passed to `function`. `caller` is the Python frame
        that made the call, and `module` is the path of the model's layer that is running, such as "layers.3.mlp".
        """

    @abstractmethod
    def report_missed_calls(self, what: str) -> None:
        """Handle calls that optrace could not see. `what` describes them, as in "the ops inside torch.cond"."""
