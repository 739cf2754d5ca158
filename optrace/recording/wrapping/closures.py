"""Wrapping a plain function in a closure of its own kind: a function, a coroutine or a generator.

A closure is used because compilers can trace one. While capture is off, it tests one flag and calls the function. A
generator's *step* runs from one `yield` to the next.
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


def wrap_in_closure(function: FunctionType, spec: Op, dispatcher: Dispatcher) -> Any:
    """Return a stand-in for `function`, whose calls `dispatcher` runs and records as calls of the op `spec`."""
    wrapper = _wrapper_maker_for(function)(function, spec, dispatcher)
    # torch.compile keeps eight graphs for each code object, so ops cannot share one.
    wrapper.__code__ = wrapper.__code__.replace(co_name=function.__name__, co_qualname=function.__qualname__)
    functools.update_wrapper(wrapper, function)
    wrapper.__optrace_op__ = spec
    wrapper.__numba__ = NumbaAttribute("__wrapped__")  # Numba compiles the function in the attribute named here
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


def _wrap_function(function: FunctionType, spec: Op, dispatcher: Dispatcher) -> Any:
    def call(*args: Any, **kwargs: Any) -> Any:
        if not stack.is_capture_on:
            return function(*args, **kwargs)
        if is_being_compiled():
            return call_under_torch_compile(spec, function, args, kwargs)
        if compiled_sites.records_ops_inside_jit:
            return call_with_inside_jit(dispatcher, spec, function, args, kwargs, sys._getframe().f_back)
        return dispatcher.call(spec, function, args, kwargs, sys._getframe().f_back)

    return call


def _wrap_coroutine(function: FunctionType, spec: Op, dispatcher: Dispatcher) -> Any:
    async def call(*args: Any, **kwargs: Any) -> Any:
        if not stack.is_capture_on:
            return await function(*args, **kwargs)
        return await dispatcher.call_async(spec, function, args, kwargs, sys._getframe().f_back)

    return call


def _wrap_generator(function: FunctionType, spec: Op, dispatcher: Dispatcher) -> Any:
    def call(*args: Any, **kwargs: Any) -> Generator[Any, Any, Any]:
        if not stack.is_capture_on:
            return (yield from function(*args, **kwargs))
        if is_being_compiled():  # The call cannot be recorded, so the op is only noted for the summary at exit.
            report_compiled_op(spec.name)
            return (yield from function(*args, **kwargs))
        generator, number = dispatcher.start_generator(spec, function, args, kwargs, sys._getframe().f_back)
        # This runs the generator so that the ops which it calls count as inside the recorded call with this number.
        steps: Any = GeneratorSteps(generator, number)
        return (yield from steps)

    return call


def _wrap_async_generator(function: FunctionType, spec: Op, dispatcher: Dispatcher) -> Any:
    # The loop does what `yield from` does, which an async generator cannot use.
    async def call(*args: Any, **kwargs: Any) -> AsyncGenerator[Any, Any]:
        generator, number = dispatcher.start_generator(spec, function, args, kwargs, sys._getframe().f_back)
        step = first_step_of(generator)
        while True:
            try:
                item = await (await_step(step, number) if stack.is_capture_on else step)
            except StopAsyncIteration:
                return
            try:
                step = generator.asend((yield item))
            except BaseException as thrown:  # noqa: BLE001 - the generator gets it, and raises it if it should
                step = generator.athrow(thrown)

    return call
