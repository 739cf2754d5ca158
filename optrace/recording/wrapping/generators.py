"""Running an op that is a generator, so that the ops which its code calls are logged as nested in that op.

The recorded call is the one that makes the generator, and `call_number` is its number in the log. A *step* runs the
generator from one `yield` to the next. Between steps the generator's consumer runs, and the consumer's calls are not
nested in the op.

A frame here is an entry on optrace's stack of running ops, and not a Python frame. Each step pushes a frame. Until that
frame is marked as done, every op that is called counts as nested in the generator's op.
"""

import sys
from collections.abc import AsyncGenerator, Awaitable, Callable, Generator
from typing import Any

from optrace.recording.op_frames import push_unrecorded_frame


class GeneratorSteps:
    """An iterator for `yield from`, which runs each step of a generator as part of the call `call_number`."""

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
        frame = push_unrecorded_frame(self._call_number)
        try:
            frame.is_done = False
            return step(*args)
        finally:
            frame.is_done = True


async def await_step(step: Awaitable[Any], call_number: int | None) -> Any:
    """Run one step of an async generator as part of the call `call_number`, and return the item that it yields."""
    frame = push_unrecorded_frame(call_number)
    try:
        frame.is_done = False
        return await step
    finally:
        frame.is_done = True


def first_step_of(generator: AsyncGenerator[Any, Any]) -> Awaitable[Any]:
    """Return the awaitable for an async generator's first step, without registering the generator with the event loop.

    The loop closes every async generator that is registered with it. It closes optrace's wrapper, and the wrapper
    closes this generator. If the loop closed this generator too, the two attempts would collide.
    """
    loop_hooks = sys.get_asyncgen_hooks()
    try:
        sys.set_asyncgen_hooks(firstiter=None, finalizer=lambda _: None)
        return generator.asend(None)
    finally:
        sys.set_asyncgen_hooks(*loop_hooks)
