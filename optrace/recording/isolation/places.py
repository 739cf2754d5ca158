"""Finding out, from a thread's Python frames, whether the thread is running the program or working for optrace.

Only a signal or a fork needs the answer. Reading it off the frames costs the recorded calls nothing, and leaves no
moment in which a flag is not yet set.
"""

from collections.abc import Callable
from enum import Enum, auto
from types import FrameType
from typing import Any, TypeVar

from optrace.runtime import stack

F = TypeVar("F", bound=Callable[..., Any])


class CodePlace(Enum):
    """Whose work a thread is doing."""

    PROGRAM = auto()
    OPTRACE = auto()
    CALLBACK = auto()  # a function of the program's that optrace has called, such as the `args` of `@optrace.op`


# optrace calls the program's functions through `stack.call_user_function`, so its frame marks a callback.
_places_by_code_id = {id(stack.call_user_function.__code__): CodePlace.CALLBACK}


def counts_as_work_of(place: CodePlace) -> Callable[[F], F]:
    """Return a decorator that says whose work a function, with all that it calls, does. It adds no wrapper."""

    def mark(function: F) -> F:
        _places_by_code_id[id(function.__code__)] = place
        return function

    return mark


def place_of(frame: FrameType | None) -> CodePlace:
    """Return whose work a thread is doing, given its innermost frame."""
    is_in_callback = False
    while frame is not None:
        place = _places_by_code_id.get(id(frame.f_code))
        if place is CodePlace.CALLBACK:
            is_in_callback = True
        elif place is CodePlace.OPTRACE:
            return CodePlace.CALLBACK if is_in_callback else CodePlace.OPTRACE
        elif place is CodePlace.PROGRAM:
            break
        frame = frame.f_back
    return CodePlace.PROGRAM
