"""The summary at the program's exit: what was recorded, what was missed, and which command to run next.

The process in which capture started is the *summary process*. Each of its child processes writes its counts to a file,
and the summary process prints one summary for all of them. `run_summary` holds the counts of this process, and
`run_summary.noted(kind)` lists the names of one kind that it has met, such as the ops that were called.
"""

import atexit
import os
import shlex
from collections import Counter
from contextlib import suppress

from optrace.model.errors import did_you_mean
from optrace.model.mask import OpMask
from optrace.recording import child_counts, identity, notices
from optrace.recording.choosing.notes import describe_scope, has_choices
from optrace.recording.choosing.steps import forget_step_count
from optrace.recording.losses import log_missing_calls
from optrace.recording.summary_data import run_summary
from optrace.recording.wrapping.compiled_ops import report_unrecorded_compiled_runs
from optrace.runtime import adapters

_MOST_LISTED_FOLDERS = 5


def cancel() -> None:
    """Forget all that was counted so far, so that the process prints no summary of it."""
    run_summary.forget_all()
    forget_step_count()
    notices.send_to(None)


def _give_summary() -> None:
    """Print the summary, unless capture was never on, or another process prints a summary that covers this one."""
    if not run_summary.settings:
        return
    report_unrecorded_compiled_runs()
    log_missing_calls()  # a last try to count, in the logs, the calls that could not be recorded
    if child_counts.is_summary_process():
        for entries in child_counts.collect_from_children():
            run_summary.add_child(entries)
    # A child gives no summary if the summary process will read its file of counts, or if it called no op.
    elif (run_summary.counts_file and run_summary.counts_file.will_be_read()) or not run_summary.noted("called op"):
        return
    if not run_summary.calls:
        _log_empty_run()
    folders = _existing_folders()
    lines = [_headline(folders), *describe_scope(), *_lines_on_losses(), *_lines_on_unused_options()]
    if next_command := _next_command(folders):
        lines.append(f"next: {next_command}")
    dropped = dict(Counter(run_summary.dropped_calls) + Counter(run_summary.calls_without_values))
    notices.say("summary", "\n  ".join(lines), calls=run_summary.calls, cases=run_summary.cases, dropped=dropped)


def _log_empty_run() -> None:
    """Write an empty log of calls to each folder of cases that exists already.

    Commands read a folder's latest log. Without a new one, they would mistake an older recording for this one.
    """
    for settings in run_summary.settings:
        if settings.writes_cases and os.path.isdir(settings.folder):
            from optrace.recording.choosing.logged_scope import log_scope  # imports NumPy
            from optrace.recording.observers.call_writer import folder_for

            with suppress(OSError):
                log_scope(settings)
                case_folder = folder_for(settings)
                case_folder.log.create()


def _existing_folders() -> list[str]:
    """Return the last few folders that capture was told to write to, and that exist."""
    return [folder for folder in run_summary.noted("folder") if os.path.isdir(folder)][-_MOST_LISTED_FOLDERS:]


def _headline(folders: list[str]) -> str:
    if run_summary.cases:
        where = f" in {', '.join(folders)}" if folders else ""
        return f"recorded {_counted(run_summary.calls, 'call')} as {_counted(run_summary.cases, 'case')}{where}"
    if run_summary.calls:
        return f"logged {_counted(run_summary.calls, 'call')}"
    return "recorded no calls"


def _lines_on_losses() -> list[str]:
    """Return lines about the calls that optrace failed to record, could not see, or recorded without values."""
    lines = []
    for cause, count in run_summary.dropped_calls.items():
        lines.append(f"dropped {_counted(count, 'call')}: {cause}")
    for what, count in run_summary.unseen_calls.items():
        lines.append(f"could not see {what} ({_counted(count, 'time')})")
    for reason, count in run_summary.calls_without_values.items():
        lines.append(f"kept no values for {_counted(count, 'call')}: {reason}")
    return lines


def _lines_on_unused_options() -> list[str]:
    """Return a line for each option that had no effect.

    Those are entries of the mask (the user's list of op names and patterns to record), and `--patch` and `--hook`
    options.
    """
    ops = set(run_summary.noted("called op"))
    lines = []
    unmatched_entries = [name for mask in run_summary.noted("mask") for name in OpMask(mask).unmatched(ops)]
    for name in dict.fromkeys(unmatched_entries):
        if name != "all":  # This entry stands for every op, so it cannot be a mistake.
            lines.append(f"the mask entry {name!r} matched no op{did_you_mean(name, ops)}")
    for target in _unused_patches():
        lines.append(f"the patch {target!r} matched no function")
    for framework in dict.fromkeys(map(adapters.framework_of_hook, _unused_hooks())):
        lines.append(f"the hook saw nothing: the program never imported {framework}")
    return lines


def _unused_patches() -> list[str]:
    """Return the `--patch` options, each of which names functions to record, that matched no function."""
    return sorted(set(identity.read_list(identity.PATCHES_VARIABLE)) - set(run_summary.noted("used patch")))


def _unused_hooks() -> list[str]:
    """Return the `--hook` options, each of which records all of a framework's ops, that were never used."""
    return sorted(set(identity.read_list(identity.HOOKS_VARIABLE)) - set(run_summary.noted("used hook")))


def _next_command(folders: list[str]) -> str | None:
    """Return the command or the action that the summary suggests to the user, if there is one."""
    log_path = notices.log_path()
    if run_summary.cases and folders:
        return f"optrace ls {shlex.quote(folders[-1])}"
    if run_summary.calls and log_path:
        return f"optrace log {shlex.quote(log_path)}"
    if not (
        run_summary.noted("called op")
        or has_choices()  # of `--steps`, `--modules` or `--ranks`
        or run_summary.unseen_calls
        or identity.read_list(identity.HOOKS_VARIABLE)  # The user has given `--hook` already.
        or _unused_patches()
    ):
        return "decorate a function with @optrace.op, or use optrace run --hook torch"
    return None


def _counted(number: int, noun: str) -> str:
    """Return text such as "1 call" or "2,000 calls"."""
    return f"1 {noun}" if number == 1 else f"{number:,} {noun}s"


atexit.register(_give_summary)
