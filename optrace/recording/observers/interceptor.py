"""What an interceptor provides: an object that gets the program's calls as they are, and may change what they run.

An observer, which writes calls down, gets a full description of each. An interceptor gets only the function and its
arguments, so it pays for no more than it needs. `optrace watch` is one. This module loads only the standard library.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from types import FrameType
from typing import Any, Protocol

from optrace.model.op import Op
from optrace.recording.settings import Settings


class Interception(Protocol):
    """One running call, in which an interceptor takes an interest."""

    @property
    def function(self) -> Callable[..., Any]:
        """What the program runs, with the call's own arguments."""

    def end(self, result: Any, raised: BaseException | None, /) -> Any:
        """See how the call ended, and return the result for the program."""


class CallInterceptor(ABC):
    """A receiver of every call that the user's settings select, also of those inside other calls.

    Several threads may use one at once. Ops that it calls are neither recorded nor intercepted. Its methods, and those
    of an `Interception`, must deal with their own failures.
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
        """See a call before it runs. Return None to hear no more of it.

        `params` are named values that belong to the call beside its arguments. `caller` is the Python frame that made
        the call, and `module` is its place in the model, such as "layers.3.mlp".
        """

    @abstractmethod
    def report_missed_calls(self, what: str) -> None:
        """Learn that something ran where optrace cannot see it, such as "the ops inside torch.cond"."""
