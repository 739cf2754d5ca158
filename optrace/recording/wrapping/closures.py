"""Wrapping a Python function in a closure that records its calls.

The closure is of the same kind as the function: a plain function, a coroutine, a generator or an async generator. A
closure is used because compilers such as `torch.compile` can trace one. While capture is off, it only tests one flag
and calls the function. A generator's *step* runs from one `yield` to the next.
"""

import functools
import inspect
import sys
from collections.abc import AsyncGenerator, Callable, Generator
from types import FunctionType
from typing import Any

from optrace.model.op import Op
from optrace.recording.dispatcher import Dispatcher
from optrace.recording.wrapping import compiled_sites
from optrace.recording.wrapping.calls import call_under_torch_compile, call_with_inside_jit
from optrace.recording.wrapping.compiled_ops import NumbaAttribute, is_being_compiled
from optrace.recording.wrapping.generators import GeneratorSteps, await_step, first_step_of
from optrace.runtime import stack
from optrace.runtime.layers.compiled import report_compiled_op


def wrap_in_closure(function: FunctionType, op: Op, dispatcher: Dispatcher) -> Any:
    """Return a wrapper for `function`. It passes each call to `dispatcher`, which runs and records it as `op`."""
    wrapper = _wrapper_maker_for(function)(function, op, dispatcher)
    # `torch.compile` keeps at most eight graphs for each code object, so each wrapper needs a code object of its own.
    wrapper.__code__ = wrapper.__code__.replace(co_name=function.__name__, co_qualname=function.__qualname__)
    functools.update_wrapper(wrapper, function)
    wrapper.__optrace_op__ = op  # marks the function as an op
    wrapper.__numba__ = NumbaAttribute("__wrapped__")  # tells Numba to compile `wrapper.__wrapped__` in its place
    return wrapper


def _wrapper_maker_for(function: FunctionType) -> Callable[[FunctionType, Op, Dispatcher], Any]:
    if inspect.iscoroutinefunction(function):
        return _wrap_coroutine
    if inspect.isasyncgenfunction(function):
        return _wrap_async_generator
    is_awaitable = function.__code__.co_flags & inspect.CO_ITERABLE_COROUTINE  # as `types.coroutine` makes it
    if inspect.isgeneratorfunction(function) and not is_awaitable:
        return _wrap_generator
    return _wrap_function


def _wrap_function(function: FunctionType, op: Op, dispatcher: Dispatcher) -> Any:
    def call(*args: Any, **kwargs: Any) -> Any:
        if not stack.is_capture_on:
            return function(*args, **kwargs)
        if is_being_compiled():
            return call_under_torch_compile(op, function, args, kwargs)
        if compiled_sites.records_ops_inside_jit:  # The user has asked to record ops under `jax.jit` too.
            return call_with_inside_jit(dispatcher, op, function, args, kwargs, sys._getframe().f_back)
        return dispatcher.call(op, function, args, kwargs, sys._getframe().f_back)

    return call


def _wrap_coroutine(function: FunctionType, op: Op, dispatcher: Dispatcher) -> Any:
    async def call(*args: Any, **kwargs: Any) -> Any:
        if not stack.is_capture_on:
            return await function(*args, **kwargs)
        return await dispatcher.call_async(op, function, args, kwargs, sys._getframe().f_back)

    return call


def _wrap_generator(function: FunctionType, op: Op, dispatcher: Dispatcher) -> Any:
    def call(*args: Any, **kwargs: Any) -> Generator[Any, Any, Any]:
        if not stack.is_capture_on:
            return (yield from function(*args, **kwargs))
        if is_being_compiled():  # The call cannot be recorded, so the summary at exit will name the op as missing.
            report_compiled_op(op.name)
            return (yield from function(*args, **kwargs))
        generator, call_number = dispatcher.start_generator(op, function, args, kwargs, sys._getframe().f_back)
        # `GeneratorSteps` runs the generator, and makes the ops that it calls count as inside this recorded call.
        steps: Any = GeneratorSteps(generator, call_number)
        return (yield from steps)

    return call


def _wrap_async_generator(function: FunctionType, op: Op, dispatcher: Dispatcher) -> Any:
    # The loop does what `yield from` does, which an async generator cannot use.
    async def call(*args: Any, **kwargs: Any) -> AsyncGenerator[Any, Any]:
        generator, call_number = dispatcher.start_generator(op, function, args, kwargs, sys._getframe().f_back)
        step = first_step_of(generator)
        while True:
            try:
                item = await (await_step(step, call_number) if stack.is_capture_on else step)
            except StopAsyncIteration:
                return
            try:
                step = generator.asend((yield item))
            except BaseException as thrown:  # noqa: BLE001 - the generator gets it, and raises it if it should
                step = generator.athrow(thrown)

    return call
