"""Running the steps of an op that is a generator, so that the ops which those steps call have it as their parent.

The recorded call is the one that makes the generator. A step runs from one `yield` to the next. Between steps the
consumer runs, and its calls are not inside the op.

A frame here is an entry on optrace's own stack of running ops, and not a Python frame. While a step's frame is not
done, the ops that are called count as inside the generator's op.
"""

import sys
from collections.abc import AsyncGenerator, Awaitable, Callable, Generator
from typing import Any

from optrace.recording.op_frames import push_unrecorded_op


class GeneratorSteps:
    """An iterator for `yield from`, which runs each step of a generator inside the call with this number."""

    def __init__(self, generator: Generator[Any, Any, Any], call_number: int | None) -> None:
        self._generator = generator
        self._call_number = call_number

    def __iter__(self) -> "GeneratorSteps":
        return self

    def __next__(self) -> Any:
        return self.send(None)

    def send(self, value: Any) -> Any:
        return self._run_step(self._generator.send, value)

    def throw(self, *exception: Any) -> Any:
        return self._run_step(self._generator.throw, *exception)

    def close(self) -> None:
        self._run_step(self._generator.close)

    def _run_step(self, step: Callable[..., Any], *args: Any) -> Any:
        frame = push_unrecorded_op(self._call_number)
        try:
            frame.is_done = False
            return step(*args)
        finally:
            frame.is_done = True


async def await_step(step: Awaitable[Any], call_number: int | None) -> Any:
    """Return the next item of an async generator, whose step runs inside the call with this number."""
    frame = push_unrecorded_op(call_number)
    try:
        frame.is_done = False
        return await step
    finally:
        frame.is_done = True


def first_step_of(generator: AsyncGenerator[Any, Any]) -> Awaitable[Any]:
    """Return the first step of a wrapped async generator, and hide the generator from the event loop.

    The loop closes the wrapper, which closes the generator. If the loop closed both, they would collide.
    """
    loop_hooks = sys.get_asyncgen_hooks()
    try:
        sys.set_asyncgen_hooks(firstiter=None, finalizer=lambda _: None)
        return generator.asend(None)
    finally:
        sys.set_asyncgen_hooks(*loop_hooks)
