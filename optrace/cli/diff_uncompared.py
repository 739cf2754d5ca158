"""What `optrace diff` says about the tensors, and the rows of tensors, that it could not pair between two runs.

A *run* is one recorded execution of a program, and the two runs are called A and B. A tensor's *partner* is the tensor
of the other run that it is compared with. A run's *coverage* lists its tensors that have no partner, or have one for
only a part. A *tap* is a value that the program recorded with `optrace.tap`. A *step* is one turn of the program's main
loop. A run's *last result* is what its last call returned, and the *result of a step* is the matching tensor in a step.

A *doubt* is a sentence that says why the runs cannot be said to agree. *Extra rows* are rows that only one run has.
They may be padding, or the other run may have lost them. So they cause a doubt, unless the user chose to ignore them.
"""

from collections.abc import Collection, Iterator
from typing import Any

from optrace.cli.diff_table import name_with_rank, tensor_json
from optrace.cli.output import format_count
from optrace.diagnose.pairing.comparison import TensorComparison
from optrace.diagnose.pairing.tensors import RunTensor

_MAX_LISTED_TAPS = 10
_OTHER_RUN = {"A": "B", "B": "A"}


class UncomparedTensors:
    """The sentences and the `--json` rows about what the pairs leave out. A run is named "A" or "B"."""

    def __init__(self, comparison: TensorComparison, runs_with_ignored_rows: Collection[str]) -> None:
        self._pairs = comparison.pairs
        self._coverage = comparison.coverage
        self._runs_with_ignored_rows = runs_with_ignored_rows

    def list_runs_with_ignored_rows(self) -> list[str]:
        """Return the runs that have extra rows which the user has chosen to ignore."""
        return [
            run for run in self._coverage if run in self._runs_with_ignored_rows and self._tensors_with_extra_rows(run)
        ]

    def describe_totals(self) -> Iterator[str]:
        shares = [
            f"{len(coverage.unpaired):,} of {coverage.tensor_count:,} tensors in {run}"
            for run, coverage in self._coverage.items()
        ]
        yield f"Unpaired: {', '.join(shares)}."
        for run in self.list_runs_with_ignored_rows():
            yield f"Ignored: {self._describe_extra_rows(run)}."

    def describe_doubts(self) -> Iterator[str]:
        for run, coverage in self._coverage.items():
            yield from self._describe_taps(f"Taps of {run} with no partner", coverage.unpaired_taps)
            partly_paired_taps = [tensor for tensor in coverage.partly_paired if tensor.is_tap]
            yield from self._describe_taps(f"Taps of {run} with a partner for only a part", partly_paired_taps)
            if results := [tensor.name for tensor in coverage.partly_paired if not tensor.is_tap]:
                count = format_count(len(results), "result")
                yield f"Only a part was compared of {count} of {run}, first {results[0]}. Is a shard or a row missing?"
            if coverage.unpaired_last_result is not None:
                yield f"The last result of {run} has no partner: {coverage.unpaired_last_result.name}."
            if self._do_both_have_unpaired_steps():
                result = coverage.unpaired_results_of_steps[0]
                yield f"The result of step {result.call.step} of {run} has no partner: {result.name}."
            if self._tensors_with_extra_rows(run) and run not in self._runs_with_ignored_rows:
                yield f"Not compared: {self._describe_extra_rows(run)}."
                yield f"If they are padding, or {_OTHER_RUN[run]} is meant to lack them, pass --ignore-extra {run}."

    def json_rows(self) -> Iterator[dict[str, Any]]:
        """Yield a row for each tensor that causes a doubt."""
        for run, coverage in self._coverage.items():
            unpaired = [*coverage.unpaired_taps, coverage.unpaired_last_result]
            if self._do_both_have_unpaired_steps():
                unpaired += coverage.unpaired_results_of_steps
            for tensor in filter(None, dict.fromkeys(unpaired)):
                yield _unpaired_json_row(tensor, run, "has no partner")
            for tensor in coverage.partly_paired:
                yield _unpaired_json_row(tensor, run, "has a partner for only a part")
            if run not in self._runs_with_ignored_rows:
                for tensor in self._tensors_with_extra_rows(run):
                    yield _unpaired_json_row(tensor, run, f"has rows that {_OTHER_RUN[run]} lacks")

    def _do_both_have_unpaired_steps(self) -> bool:
        """Return whether each run has a step whose result has no partner.

        If only one run has such steps, they count as its extra rows. If both have some, those results may be wrong.
        """
        return all(coverage.unpaired_results_of_steps for coverage in self._coverage.values())

    def _tensors_with_extra_rows(self, run: str) -> list[RunTensor]:
        """Return the run's tensors that have extra rows, and the results of the steps that only this run has."""
        coverage = self._coverage[run]
        if self._do_both_have_unpaired_steps():
            return coverage.with_extra_rows
        return coverage.with_extra_rows + coverage.unpaired_results_of_steps

    def _describe_extra_rows(self, run: str) -> str:
        """Return a phrase that counts the run's tensors with extra rows, and gives the shapes of the first."""
        tensors = self._tensors_with_extra_rows(run)
        first = tensors[0]
        example = f"all of {name_with_rank(first)} in step {first.call.step}"
        if pairs := self._pairs.involving(first):
            partner = pairs[0].b if run == "A" else pairs[0].a
            example = f"{name_with_rank(first)} {list(first.shape)} against {partner.name} {list(partner.shape)}"
        return f"rows that only {run} has, in {format_count(len(tensors), 'tensor')}, first {example}"

    def _describe_taps(self, title: str, taps: list[RunTensor]) -> Iterator[str]:
        first_of_each_name: dict[str, RunTensor] = {}
        for tap in taps:
            first_of_each_name.setdefault(name_with_rank(tap), tap)
        names = list(map(self._name_tap, first_of_each_name.values()))
        if names:
            others = len(names) - _MAX_LISTED_TAPS
            ending = f", and {others:,} more" if others > 0 else ""
            hint = "Name a partner with --pair, or leave a tap out with --ops=-NAME."
            yield f"{title}: {', '.join(names[:_MAX_LISTED_TAPS])}{ending}. {hint}"

    def _name_tap(self, tap: RunTensor) -> str:
        """Return the tap's name, and that of a tensor of A that resembles it, if there is one."""
        # A look-alike is a pair that was rejected, because its tensors are similar but do not stand for the same thing.
        look_alike = self._pairs.look_alikes.get(tap)
        return name_with_rank(tap) + ("" if look_alike is None else f" (a little like {look_alike.a.name})")


def _unpaired_json_row(tensor: RunTensor, run: str, problem: str) -> dict[str, Any]:
    context = tensor.call.context
    return {
        "status": f"only_{run.lower()}",
        "op": context.op,
        "module": tensor.module,
        "step": tensor.call.step,
        "site": context.site,
        "rank": context.rank,
        "reason": f"{tensor.name} {problem}",
        "input_error": 0.0,
        "output_error": 0.0,
        "a": tensor_json(tensor) if run == "A" else None,
        "b": tensor_json(tensor) if run == "B" else None,
    }
