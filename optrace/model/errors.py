"""The exceptions that optrace raises on purpose."""

from collections.abc import Iterable


class OptraceError(Exception):
    """The base class of optrace's exceptions. The message is written for the user, and needs no traceback."""


class UsageError(OptraceError, ValueError):
    """A setting, an argument or a description of a tensor that is not valid."""


class CaseError(OptraceError):
    """A file that cannot be read as test cases. The message names the file and the cause."""


class Unsupported(OptraceError):
    """Raised by a kernel that cannot run a test case. The case is then reported as `skipped`, with this message."""


class MissingDtype(Unsupported):
    """Raised when a device does not support a dtype. For example, Apple's MPS does not support float64."""


def did_you_mean(name: str, candidates: Iterable[str]) -> str:
    """Return a text like " (did you mean x?)" with the candidates that are close to `name`, or "" if none is close."""
    from difflib import get_close_matches  # not at the top, so that importing optrace stays quick

    matches = get_close_matches(name, list(candidates))
    return f" (did you mean {', '.join(matches)}?)" if matches else ""
