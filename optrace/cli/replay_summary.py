"""The text that `optrace replay` and `optrace watch` print: failures, a table by op, and notes on what passes prove.

A *verdict* is the result of judging a kernel on one test case or one call. Its status "ran" means that the kernel
returned, but nothing showed whether its values are right. Its `notes` say what the kernel's author should know, even
after a pass. A *conflict* is two cases that have equal inputs and different outputs. The *reference* is a trusted
implementation that the user gives with `--ref`. `say` prints lines to stdout.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

from optrace.cli.output import format_count, print_table, say
from optrace.replay.checking.verdict import FAILURES, STATUSES, Verdict, ops_that_the_reference_never_ran

_FAILURES_SHOWN_PER_OP = 3
_CONFLICTS_SHOWN = 3
_REASONS_SHOWN = 8
_NOTES_SHOWN = 8
_OPS_NAMED = 8


def print_summary(verdicts: list[Verdict]) -> None:
    """Print the first failures of each op, a table that counts the statuses by op, and the totals."""
    VerdictSummary([(verdict, 1) for verdict in verdicts]).print()


def describe_what_is_proved(verdicts: list[Verdict], conflicts: list[tuple[str, str]], strict: bool) -> Iterator[str]:
    """Yield sentences that say how much the verdicts prove. See `VerdictSummary.notes` for the parameters."""
    return VerdictSummary([(verdict, 1) for verdict in verdicts]).notes(conflicts, strict)


@dataclass
class VerdictSummary:
    """The verdicts of one command, and the words with which to print them."""

    counted_verdicts: list[tuple[Verdict, int]]  # each verdict, with the number of cases or calls that got it
    noun: str = "case"  # the word for what was judged: "case" or "call"
    hint_after_omissions: str = "; --json lists them all"  # ends each line such as "... and 5 more"
    shows_op_coverage: bool = True  # whether the totals say how many of the ops the implementation has

    def print(self) -> None:
        """Print the first failures of each op, a table that counts the statuses by op, and the totals."""
        if not self.counted_verdicts:
            return
        counts_by_op: dict[str, Counter[str]] = defaultdict(Counter)
        failures_by_op: dict[str, list[Verdict]] = defaultdict(list)
        for verdict, count in self.counted_verdicts:
            counts_by_op[verdict.op][verdict.status] += count
            if verdict.status in FAILURES:
                failures_by_op[verdict.op].append(verdict)
        for op in counts_by_op:
            self._print_failures(op, failures_by_op[op])

        totals = sum(counts_by_op.values(), Counter[str]())
        statuses = [status for status in STATUSES if totals[status] or status == "pass"]
        rows = [(op, *(counts_by_op[op][status] for status in statuses)) for op in sorted(counts_by_op)]
        print_table(("op", *statuses), rows)
        self._print_reasons_for_not_comparing()
        by_status = ", ".join(f"{totals[status]:,} {status}" for status in statuses)
        say(f"{format_count(totals.total(), self.noun)}: {by_status}.{self._describe_coverage(len(counts_by_op))}")

    def _describe_coverage(self, op_count: int) -> str:
        """Return a sentence, after a space, that says how many of the ops have a kernel."""
        if not self.shows_op_coverage:
            return ""
        implemented_ops = {verdict.op for verdict, _ in self.counted_verdicts if verdict.cause != "not implemented"}
        return f" The implementation covers {len(implemented_ops)} of {format_count(op_count, 'op')}."

    def _print_failures(self, op: str, failures: list[Verdict]) -> None:
        for verdict in failures[:_FAILURES_SHOWN_PER_OP]:
            name = verdict.path if verdict.id in verdict.path else f"{verdict.path} {verdict.id}"
            say(f"{verdict.status.upper()} {name or op}", f"  {verdict.reason}")
        if len(failures) > _FAILURES_SHOWN_PER_OP:
            say(f"... and {len(failures) - _FAILURES_SHOWN_PER_OP:,} more of {op}{self.hint_after_omissions}")
        if failures:
            say("")

    def _print_reasons_for_not_comparing(self) -> None:
        """Print the most common reasons why something was skipped, or only "ran" with no comparison of its values."""
        reasons: Counter[tuple[str, str]] = Counter()
        for verdict, count in self.counted_verdicts:
            if verdict.status in ("ran", "skipped"):
                reasons[verdict.status, verdict.reason] += count
        say("")
        for (status, reason), count in reasons.most_common(_REASONS_SHOWN):
            say(f"{count:,} {status}: {reason}")
        if len(reasons) > _REASONS_SHOWN:
            say(f"... and {format_count(len(reasons) - _REASONS_SHOWN, 'other reason')}{self.hint_after_omissions}")

    def notes(self, conflicts: list[tuple[str, str]], strict: bool) -> Iterator[str]:
        """Yield sentences that say how much the verdicts prove.

        Each of the `conflicts` is a pair of case ids. `strict` is the option `--strict`, which also fails the cases
        whose values were not compared.
        """
        verdicts = [verdict for verdict, _ in self.counted_verdicts]
        yield from self._describe_common_notes()
        if ops := ops_that_the_reference_never_ran(verdicts):
            yield f"The reference ran on no {self.noun} of {_name_first_few(ops)}, so nothing was compared there."
        if ops := sorted({verdict.op for verdict in verdicts if verdict.lacks_reference}):
            yield f"--ref does not implement {_name_first_few(ops)}: those {self.noun}s were run without it."
        failed_only_by_strict = sum(
            count
            for verdict, count in self.counted_verdicts
            if verdict.fails_the_command(strict) and not verdict.fails_the_command()
        )
        if failed_only_by_strict:
            yield f"--strict fails {format_count(failed_only_by_strict, self.noun)} whose values were not compared."
        # A pass proves little if the expected values are trivial, such as all zeros.
        if trivial_count := sum(count for verdict, count in self.counted_verdicts if verdict.could_hardly_fail):
            trivial = format_count(trivial_count, self.noun)
            yield f"{trivial} could hardly have failed: the expected values are empty, zeros, NaN or unchanged."
        for first, second in conflicts[:_CONFLICTS_SHOWN]:
            yield f"Conflict: {first} and {second} have equal inputs and different outputs."
        if len(conflicts) > _CONFLICTS_SHOWN:
            yield f"... and {format_count(len(conflicts) - _CONFLICTS_SHOWN, 'more conflict')}."
        if not any(verdict.status == "pass" or verdict.fails_the_command() for verdict in verdicts):
            yield "Nothing was compared."

    def _describe_common_notes(self) -> Iterator[str]:
        notes: Counter[str] = Counter()
        for verdict, count in self.counted_verdicts:
            for note in verdict.notes:
                notes[note] += count
        for note, count in notes.most_common(_NOTES_SHOWN):
            yield f"In {format_count(count, self.noun)}, {note}."
        if len(notes) > _NOTES_SHOWN:
            yield f"... and {format_count(len(notes) - _NOTES_SHOWN, 'other note')}{self.hint_after_omissions}."


def _name_first_few(ops: list[str]) -> str:
    """Return the first few names, and the number of the others."""
    named = ", ".join(ops[:_OPS_NAMED])
    return f"{named} and {len(ops) - _OPS_NAMED} more" if len(ops) > _OPS_NAMED else named
