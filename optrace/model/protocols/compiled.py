"""Optional methods with which optrace records calls inside a framework's compiled code.

They belong to the framework's adapter, which is the object that teaches optrace that framework.
"""

from collections.abc import Callable
from traceback import FrameSummary
from typing import Any, Protocol, TypeAlias

from optrace.model.protocols.tensors import Function

# A function that records a call after a compiled graph has run that call. It takes four arguments:
# - a key that names the call in the graph;
# - a function that makes the same changes to the arguments as the call did, and returns the call's result;
# - the call's `args`, and its `kwargs`.
GraphReceiver: TypeAlias = Callable[[str, Function, tuple[Any, ...], dict[str, Any]], None]


class TracedCalls(Protocol):
    """A framework that traces a function by running it on stand-ins for its tensors, called tracers, as JAX does."""

    def send_when_run(self, receive: Callable[[Any], None], values: Any, as_batch: bool) -> None:
        """Make the compiled code call `receive(values)` each time it runs, with real tensors in place of the tracers.

        Under a batching transformation such as `vmap`, `receive` is called once with the whole batch if `as_batch`.
        Otherwise it is called for each item.
        """

    def keep_calls_out_of_exports(self) -> None:
        """Make `send_when_run` raise in code that is being exported, since exported code must run without Python.

        optrace calls this method once.
        """

    def wait_for_sent_values(self) -> None:
        """Wait until the compiled code that this thread has started has made all its calls of `receive`."""

    def forget_compiled_code(self) -> None:
        """Make the framework trace each function again when it is next called."""


class GraphCalls(Protocol):
    """An object that puts calls into the graph that is being compiled, in such a way that each run records them."""

    def call(self, key: str, function: Function, args: tuple[Any, ...], kwargs: dict[str, Any], may_write: bool) -> Any:
        """Return `function(*args, **kwargs)`. Make the graph call the `GraphReceiver` with `key` after each run.

        The compiler traces this method. `may_write` says that the function may change its arguments in place.
        """

    def traced_frames(self) -> list[FrameSummary]:
        """Return the calls that the compiler is tracing at this moment, outermost first."""


class GraphCompiling(Protocol):
    """A framework that makes a graph from a function's bytecode, as `torch.compile` does."""

    def graph_calls(self, receive: GraphReceiver) -> GraphCalls:
        """Return the object that adds recorded calls to a graph. optrace calls this once."""
