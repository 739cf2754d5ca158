"""The verdicts on calls that `optrace watch` could not judge.

That command judges each call of the running program by running a second function on the same inputs, and comparing the
results. Any code that cannot handle a call raises `Unsupported`.

The status "ran" means that a call ran, but its values were not compared. A verdict's `cause` is a fixed word for the
kind of reason.
"""

import traceback

from optrace.model.errors import Unsupported
from optrace.replay.binding.implementation import MistypedName
from optrace.replay.binding.lookup import NoImplementation
from optrace.replay.checking.verdict import Verdict


class RandomResult(Unsupported):
    """The error for a call whose results are random, so that those of a second function cannot be compared."""


def verdict_on_unjudged(op: str, error: BaseException) -> Verdict:
    """Return the verdict on a call that this error kept from being judged."""
    if isinstance(error, MistypedName):  # The user's module names an op or an argument slightly wrongly.
        return Verdict("error", str(error), op=op)
    if isinstance(error, NoImplementation):
        return Verdict("skipped", str(error), cause="not implemented", op=op)
    if isinstance(error, RandomResult):
        return Verdict("ran", str(error), cause="random", op=op)
    if isinstance(error, MemoryError) or isinstance(error.__cause__, MemoryError):
        return Verdict("skipped", f"there was no memory to judge {op}", cause="no memory", op=op)
    if isinstance(error, Unsupported):
        return Verdict("skipped", str(error), op=op)
    # Any other error is a fault in optrace itself. The reason names the line that raised it.
    *_, frame = traceback.extract_tb(error.__traceback__)
    message = str(error).partition("\n")[0]
    reason = f"watch failed on {op} ({type(error).__name__} at {frame.filename}:{frame.lineno}: {message})"
    return Verdict("skipped", reason, cause="undecided", op=op)
