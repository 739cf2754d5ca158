"""The exceptions that optrace raises on purpose."""

from collections.abc import Iterable


class OptraceError(Exception):
    """The base class of optrace's exceptions. The message is written for the user, and needs no traceback."""


class UsageError(OptraceError, ValueError):
    """A setting, an argument or a description of a tensor that is not valid."""


class CaseError(OptraceError):
    """A file that cannot be read as cases. The message names the file and the cause."""


class Unsupported(OptraceError):
    """Raised by an implementation to decline a case, which is then `skipped` with this reason."""


class MissingDtype(Unsupported):
    """The error for a device that has no tensors of some dtype, as Apple's MPS has none of float64."""


def did_you_mean(name: str, candidates: Iterable[str]) -> str:
    """Return a clause for the end of a message that lists the candidates close to `name`, or "" if none is."""
    from difflib import get_close_matches  # not at the top, so that importing optrace stays quick

    matches = get_close_matches(name, list(candidates))
    return f" (did you mean {', '.join(matches)}?)" if matches else ""
