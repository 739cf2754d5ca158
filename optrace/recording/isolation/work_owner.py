"""Finding out, from a thread's Python frames, whether the thread is running the program or working for optrace.

The answer is needed only when a signal arrives or a thread forks, since both are deferred during optrace's work. A flag
could give the same answer. But setting it would slow each recorded call, and a signal could arrive just before it is
set.
"""

from collections.abc import Callable
from enum import Enum, auto
from types import FrameType
from typing import Any, TypeVar

from optrace.runtime import stack

F = TypeVar("F", bound=Callable[..., Any])


class WorkOwner(Enum):
    """Whose work a thread is doing."""

    PROGRAM = auto()
    OPTRACE = auto()
    CALLBACK = auto()  # optrace has called a function of the program, such as one given to `optrace.register_type`


# optrace calls the program's functions through `stack.call_user_function`, whose frame therefore marks a callback.
_owners_by_code_id = {id(stack.call_user_function.__code__): WorkOwner.CALLBACK}


def counts_as_work_of(owner: WorkOwner) -> Callable[[F], F]:
    """Return a decorator that marks a function, with all that it calls, as the work of `owner`.

    The decorator only remembers the function's code object, and returns the function unchanged.
    """

    def mark(function: F) -> F:
        _owners_by_code_id[id(function.__code__)] = owner
        return function

    return mark


def work_owner_of(frame: FrameType | None) -> WorkOwner:
    """Return whose work a thread is doing, given its innermost frame."""
    is_in_callback = False
    while frame is not None:
        owner = _owners_by_code_id.get(id(frame.f_code))
        if owner is WorkOwner.CALLBACK:
            is_in_callback = True
        elif owner is WorkOwner.OPTRACE:
            return WorkOwner.CALLBACK if is_in_callback else WorkOwner.OPTRACE
        elif owner is WorkOwner.PROGRAM:
            break
        frame = frame.f_back
    return WorkOwner.PROGRAM
