"""The messages that capture gives to the user: warnings, and the summary at exit of what was recorded.

They go to the log file that `send_to` was last given, which the user names in GEN_CASE_LOG. Without a log file, they go
to stderr.
"""

import sys
from contextlib import suppress
from typing import Any

_log_path: str | None = None
_given_warnings: set[str] = set()


def send_to(log_path: str | None) -> None:
    """Send later messages to this log file, or to stderr if it is None."""
    global _log_path
    _log_path = log_path


def log_path() -> str | None:
    """Return the file that messages go to, or None if they go to stderr."""
    return _log_path


def say(event: str, message: str, **fields: Any) -> None:
    """Write a message to the log file, or to stderr if there is no log file or the write fails.

    `event` is the kind of message, such as "warning". It and the `fields` are written only to the log file, as JSON.
    """
    message = message.encode(errors="replace").decode()
    if _log_path:
        with suppress(OSError, ValueError):
            from optrace.recording.json_log import log_event  # structlog is slow to import

            log_event(_log_path, event, message=message, **fields)
            return
    with suppress(OSError, ValueError, AttributeError):  # stderr may be full, closed or None
        sys.stderr.write(f"optrace: {message}\n")


def warn_once(message: str) -> None:
    if message not in _given_warnings:
        _given_warnings.add(message)
        say("warning", message)
