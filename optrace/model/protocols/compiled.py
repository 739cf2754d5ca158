"""The optional additions to an adapter with which optrace records calls inside the framework's compiled code."""

from collections.abc import Callable
from traceback import FrameSummary
from typing import Any, Protocol, TypeAlias

from optrace.model.protocols.tensors import Function

# Records one run of a call. It takes a key that names the call in the graph, a function that repeats what the call
# did to its arguments and returns its result, and the call's `args` and `kwargs`.
GraphReceiver: TypeAlias = Callable[[str, Function, tuple[Any, ...], dict[str, Any]], None]


class TracedCalls(Protocol):
    """A framework that traces a function by running it on stand-ins for its tensors, called tracers, as JAX does."""

    def send_when_run(self, receive: Callable[[Any], None], values: Any, as_batch: bool) -> None:
        """Have `receive` called on each run, with `values` in which real tensors have replaced the tracers.

        Under a batching transformation it is called once with the whole batch if `as_batch`, and else for each item.
        """

    def keep_calls_out_of_exports(self) -> None:
        """Make `send_when_run` raise in code that is being exported to run without Python. This is called once."""

    def wait_for_sent_values(self) -> None:
        """Wait until the code that this thread has started has made all such calls."""

    def forget_compiled_code(self) -> None:
        """Make the framework trace each function again when it is next called."""


class GraphCalls(Protocol):
    """What `GraphCompiling.graph_calls` returns. The compiler traces `call`."""

    def call(self, key: str, function: Function, args: tuple[Any, ...], kwargs: dict[str, Any], may_write: bool) -> Any:
        """Return `function(*args, **kwargs)`, and have the `GraphReceiver` called with `key` after each run."""

    def traced_frames(self) -> list[FrameSummary]:
        """Return the calls that the compiler is tracing at this moment, outermost first."""


class GraphCompiling(Protocol):
    """A framework that makes a graph from a function's bytecode, as `torch.compile` does."""

    def graph_calls(self, receive: GraphReceiver) -> GraphCalls:
        """Return the object that adds recorded calls to a graph. optrace calls this once."""
