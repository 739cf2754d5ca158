"""What this process recorded and dropped, told once as it exits."""

import atexit
import os
import shlex
import sys
from collections import Counter
from contextlib import suppress
from typing import Any

from optrace.model.errors import did_you_mean
from optrace.model.mask import Mask
from optrace.recording import identity
from optrace.recording.settings import Settings
from optrace.runtime.bounded_cache import BoundedCache

_LISTED = 5


class Tally:
    def __init__(self) -> None:
        self.settings: dict[Settings, None] = {}
        self.ops: set[str] = set()  # every op that was called, recorded or not
        self.unpatched: set[str] = set()  # patches that have not found a function
        self.unhooked: set[str] = set()  # frameworks that have not been imported
        self._warnings: set[str] = set()
        self.reset()

    def reset(self) -> None:
        self.calls = 0
        self.cases = 0
        self._recent_cases: BoundedCache[str, None] = BoundedCache(1 << 16)
        self.without_values: Counter[str] = Counter()
        self.failures: Counter[str] = Counter()

    def watch(self, settings: Settings) -> None:
        self.settings.pop(settings, None)
        self.settings[settings] = None  # the latest comes last

    def wrote(self, case: str) -> None:
        """Several `capture` blocks may each write the same case."""
        self.cases += case not in self._recent_cases
        self._recent_cases.put(case, None)

    def failed(self, op: str, error: Exception) -> None:
        """Logged the first time, and counted after that."""
        cause = error.strerror if isinstance(error, OSError) and error.strerror else type(error).__name__
        self.failures[cause] += 1
        if self.failures[cause] == 1:
            from traceback import format_exception_only

            detail = format_exception_only(error)[-1].strip()
            self.say("warning", f"could not record {op} ({detail}); the program goes on")

    def kept_no_values(self, reason: str, warn: bool) -> None:
        self.without_values[reason] += 1
        if warn and self.without_values[reason] == 1:
            self.say("warning", f"{reason}; capture goes on without values")

    def warn_once(self, message: str) -> None:
        if message not in self._warnings:
            self._warnings.add(message)
            self.say("warning", message)

    def say(self, event: str, message: str, **facts: Any) -> None:
        """To the log's file, or else to stderr, which may be full, closed or None."""
        message = message.encode(errors="replace").decode()
        with suppress(OSError, ValueError):
            if log := next(reversed(self.settings)).log:
                from optrace.recording.events import logger

                logger(log).tell(event, message=message, **facts)
                return
        with suppress(OSError, ValueError, AttributeError):
            sys.stderr.write(f"optrace: {message}\n")

    def summarise(self) -> None:
        """A child with nothing to tell, such as one of multiprocessing's helpers, stays silent."""
        if self.settings and (self.ops or identity.is_first_process()):
            dropped = dict(self.failures + self.without_values)
            self.say("summary", "\n  ".join(self._lines()), calls=self.calls, cases=self.cases, dropped=dropped)

    def _lines(self) -> list[str]:
        folders = list(dict.fromkeys(s.folder for s in self.settings if os.path.isdir(s.folder)))[-_LISTED:]
        log = next(reversed(self.settings)).log
        if self.cases:
            where = f" in {', '.join(folders)}" if folders else ""
            lines = [f"recorded {_count(self.calls, 'call')} as {_count(self.cases, 'case')}{where}"]
        else:
            lines = [f"logged {_count(self.calls, 'call')}" if self.calls else "recorded no calls in this process"]
        lines += [f"dropped {_count(n, 'call')}: {cause}" for cause, n in self.failures.items()]
        lines += [f"kept no values for {_count(n, 'call')}: {why}" for why, n in self.without_values.items()]
        unmatched = dict.fromkeys(name for s in self.settings for name in Mask(s.ops).unmatched(self.ops))
        lines += [
            f"the mask entry {name!r} matched no op{did_you_mean(name, self.ops)}"
            for name in unmatched
            if name != "all"
        ]
        lines += [f"the patch {target!r} matched no function" for target in sorted(self.unpatched)]
        lines += [f"the hook saw nothing: this process never imported {name}" for name in sorted(self.unhooked)]
        if self.cases and folders:
            lines.append(f"next: optrace ls {shlex.quote(folders[-1])}")
        elif self.calls and log:
            lines.append(f"next: optrace log {shlex.quote(log)}")
        elif not (self.ops or self.unhooked or self.unpatched):
            lines.append("next: decorate a function with @optrace.op, or use optrace run --hook torch")
        return lines


def _count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


tally = Tally()
atexit.register(tally.summarise)
os.register_at_fork(after_in_child=tally.reset)
