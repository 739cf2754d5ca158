"""The summary that a process gives as it exits: what it recorded, what it missed, and which command to run next."""

import atexit
import os
import shlex

from optrace.model.errors import did_you_mean
from optrace.model.mask import Mask
from optrace.recording import identity, notices
from optrace.recording.tally import tally

_MOST_LISTED_FOLDERS = 5


def cancel() -> None:
    """Forget the capture so far, so that the process gives no summary of it."""
    tally.settings.clear()
    tally.reset_counts()
    notices.send_to(None)


def _give_summary() -> None:
    """Give the summary, unless capture was never on or this is a child that called no op, such as a pool's manager."""
    if not tally.settings or not (tally.called_ops or identity.is_first_process()):
        return
    folders = _existing_folders()
    lines = [_headline(folders), *_lines_on_losses(), *_lines_on_unused_options()]
    if next_step := _next_step(folders):
        lines.append(f"next: {next_step}")
    dropped = dict(tally.dropped_calls + tally.calls_without_values)
    notices.say("summary", "\n  ".join(lines), calls=tally.calls, cases=tally.cases, dropped=dropped)


def _existing_folders() -> list[str]:
    """Return the last few folders that capture was directed to and that exist."""
    folders = dict.fromkeys(settings.folder for settings in tally.settings)
    return [folder for folder in folders if os.path.isdir(folder)][-_MOST_LISTED_FOLDERS:]


def _headline(folders: list[str]) -> str:
    if tally.cases:
        where = f" in {', '.join(folders)}" if folders else ""
        return f"recorded {_counted(tally.calls, 'call')} as {_counted(tally.cases, 'case')}{where}"
    if tally.calls:
        return f"logged {_counted(tally.calls, 'call')}"
    return "recorded no calls in this process"


def _lines_on_losses() -> list[str]:
    lines = []
    for cause, count in tally.dropped_calls.items():
        lines.append(f"dropped {_counted(count, 'call')}: {cause}")
    for what, count in tally.unseen_calls.items():
        lines.append(f"could not see {what} ({_counted(count, 'time')})")
    for reason, count in tally.calls_without_values.items():
        lines.append(f"kept no values for {_counted(count, 'call')}: {reason}")
    return lines


def _lines_on_unused_options() -> list[str]:
    """Return a line for each mask entry, patch and hook that had no effect."""
    ops = tally.called_ops
    lines = []
    for name in dict.fromkeys(name for settings in tally.settings for name in Mask(settings.ops).unmatched(ops)):
        if name != "all":
            lines.append(f"the mask entry {name!r} matched no op{did_you_mean(name, ops)}")
    for target in sorted(tally.unmatched_patches):
        lines.append(f"the patch {target!r} matched no function")
    for framework in sorted(tally.unattached_hooks):
        lines.append(f"the hook saw nothing: this process never imported {framework}")
    return lines


def _next_step(folders: list[str]) -> str | None:
    log_path = notices.log_path()
    if tally.cases and folders:
        return f"optrace ls {shlex.quote(folders[-1])}"
    if tally.calls and log_path:
        return f"optrace log {shlex.quote(log_path)}"
    if not (tally.called_ops or tally.unattached_hooks or tally.unmatched_patches):
        return "decorate a function with @optrace.op, or use optrace run --hook torch"
    return None


def _counted(number: int, noun: str) -> str:
    """Return text such as "1 call" or "2,000 calls"."""
    return f"1 {noun}" if number == 1 else f"{number:,} {noun}s"


atexit.register(_give_summary)
