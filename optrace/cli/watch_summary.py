"""What `optrace watch` prints once its program has ended: a table of results, any crash, and the next command to run.

A *run* is one execution of the program, with all its processes. Its *scope* is the steps (turns of its main loop),
modules and ranks (processes) that the user chose to watch. A *verdict* is the result of judging one call, and
`results.tallies` has each verdict with the number of calls that got it. A *fatal call* is one during which a process
died.

The program may also record its calls, which it does if `settings.mode` is not 0. A recording has its own summary, which
one *summary process* prints at exit. `run_summary` holds the counts for it, and the other processes send their counts
through the files of `child_counts`.
"""

import os
import shlex
import sys
from collections.abc import Iterator
from contextlib import redirect_stdout
from dataclasses import replace
from pathlib import Path

from optrace.cli.output import say
from optrace.cli.recording_hint import recording_command
from optrace.cli.replay_summary import VerdictSummary
from optrace.live.live_call import PlaceInProgram
from optrace.live.options import WatchOptions
from optrace.live.reporting.crash_note import collect_fatal_calls
from optrace.live.reporting.results import WatchResults
from optrace.live.reporting.shared_counts import collect_results
from optrace.recording import child_counts, identity
from optrace.recording.choosing.notes import describe_scope
from optrace.recording.settings import Settings
from optrace.recording.summary_data import run_summary
from optrace.replay.checking.verdict import Verdict
from optrace.store.log.logged_call import LoggedCall, read_logged_case, shorten_site


class WatchedRun:
    """One run of a watched program. Make it before the program starts, since it adds to the program's environment."""

    def __init__(self, options: WatchOptions, environ: dict[str, str]) -> None:
        self._options = options
        self._settings = Settings.read(environ)
        self._run = environ[identity.RUN_VARIABLE]
        environ["GEN_CASE_DIR"] = self._settings.dir
        # This process becomes the summary process, unless it has inherited one. Counts are sent to its folder.
        environ[child_counts.FOLDER_VARIABLE] = child_counts.counts_folder()
        if self._settings.mode:  # Calls are recorded too, so the recording's summary must be printed at exit.
            run_summary.add_settings(self._settings)

    def summarise(self) -> int:
        """Print the summary to stderr, and return the exit status that the verdicts add up to."""
        assert self._options.counts_folder is not None
        results = collect_results(Path(self._options.counts_folder))
        fatal_calls = collect_fatal_calls(Path(self._settings.folder), self._run)
        for call in fatal_calls:
            results.add(_verdict_on_fatal(call))
        scope_lines = self._describe_scope()
        if not results.tallies and self._is_rank_left_out():
            return 0
        summary = VerdictSummary(
            _with_short_texts(results.tallies),
            noun="call",
            hint_after_omissions="",
            shows_op_coverage=bool(self._options.impl),  # `impl` has the modules with the user's kernels.
        )
        with redirect_stdout(sys.stderr):
            summary.print()
            lines = [*summary.notes(conflicts=[], strict=False), *scope_lines, *self._advice(results, fatal_calls)]
            for line in lines:
                say(line)
        return results.exit_status

    def _describe_scope(self) -> list[str]:
        """Return lines that say how steps were counted, and what the user chose to watch.

        Return no lines if the recording's summary will have them, or if another process is the summary process.
        """
        if self._settings.mode or not child_counts.is_summary_process():
            return []
        for entries in child_counts.collect_from_children():
            run_summary.add_child(entries)
        return [f"optrace: {line}" for line in describe_scope()]

    def _is_rank_left_out(self) -> bool:
        """Return whether this command runs as one rank of a distributed job, and `--ranks` chose only others."""
        chosen = self._settings.scope.ranks
        return bool(chosen) and identity.has_rank() and identity.rank() not in chosen

    def _advice(self, results: WatchResults, fatal_calls: list[LoggedCall]) -> Iterator[str]:
        """Yield advice on what to run next."""
        # If the user chose a scope, that may be why no call was seen, and `_describe_scope` has said so.
        if not (results.tallies or self._settings.scope):
            yield "watch saw no calls: decorate a function with @optrace.op, or pass --hook torch"
        for call in fatal_calls:
            yield f"record the values of {call.begin.op}: {recording_command(call)}"
        written = [verdict for verdict in results.failures if verdict.path and verdict.status != "crash"]
        if written:
            yield f"next: {shlex.join(self._command_for(written[0]))}"

    def _command_for(self, failure: Verdict) -> list[str]:
        """Return the words of the command that shows this failure again."""
        path = shorten_site(failure.path)  # relative to the working directory
        if not self._options.compares_values:
            return ["optrace", "show", path]  # Results were only searched for NaNs.
        words = ["optrace", "replay", path, *self._kernel_options()]
        case = read_logged_case(failure.path)
        if failure.is_in_backward and case is not None and not self._options.ref:
            # The gradient was wrong. A saved case has no gradients, so the program's own function must be the reference
            # that gives the right ones. `source` names that function as `module:function`.
            words += ["--ref", case.record.source.partition(":")[0]]
        return words

    def _kernel_options(self) -> Iterator[str]:
        """Yield the words of the options `--impl`, `--ref` and `--criteria` that this command was given."""
        for option, names in (("--impl", self._options.impl), ("--ref", self._options.ref)):
            for name in map(str, names):
                yield from (option, os.path.relpath(name) if os.path.isabs(name) else name)
        if self._options.criteria:
            yield from ("--criteria", self._options.criteria)


def _with_short_texts(tallies: list[tuple[Verdict, int]]) -> list[tuple[Verdict, int]]:
    """Return the tallies with relative paths, and with shorter reasons.

    If the user's modules have a kernel for any op, the verdicts of all ops without a kernel get one common reason.
    """
    implemented_ops = {verdict.op for verdict, _ in tallies if verdict.cause != "not implemented"}
    shortened = []
    for verdict, calls in tallies:
        is_unimplemented = bool(implemented_ops) and verdict.op not in implemented_ops
        reason = "the op is not implemented" if is_unimplemented else verdict.reason
        shortened.append((replace(verdict, path=shorten_site(verdict.path), reason=reason), calls))
    return shortened


def _verdict_on_fatal(call: LoggedCall) -> Verdict:
    begin = call.begin  # the line that was logged before the call ran
    place = PlaceInProgram(begin.file, begin.line, begin.module, begin.step)
    reason = f"the process died during this call ({place.describe(call.process.rank)})"
    return Verdict("crash", reason, cause="signal", op=begin.op, path=call.case_path or "")
