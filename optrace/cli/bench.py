"""`optrace bench`."""

from collections import Counter
from functools import partial
from itertools import chain
from typing import Annotated, Any

from typer import Option

from optrace.cli.options import CasePath, Compile, CriteriaText, Device, Impl, Json, OnlyRun, Ops, Ref, Timeout
from optrace.cli.output import complain, count, print_json, print_table, progress, say, stdout_reserved
from optrace.cli.selection import Selection
from optrace.diagnose.bench import Bencher, Cost, by_op, speed_up, total
from optrace.formats.load import estimate_case_count
from optrace.model.criteria import parse_criteria
from optrace.replay.checking.verdict import FAILURES, Verdict
from optrace.replay.plan import TIMEOUT, Plan
from optrace.replay.workers.pool import Pool

_SHOWN = 10


def command(
    path: CasePath = None,
    impl: Impl = None,
    ref: Ref = None,
    ops: Ops = None,
    run: OnlyRun = None,
    device: Device = None,
    compile: Compile = False,
    criteria: CriteriaText = None,
    seconds: Annotated[float, Option(min=0, help="How long to go on timing each case.")] = 0.2,
    timeout: Timeout = TIMEOUT,
    json: Json = False,
) -> None:
    """Time each case, weighted by how often it was called."""
    plan = Plan(tuple(impl or ()), tuple(ref or ()), device, compile, parse_criteria(criteria), timeout)
    selection = Selection(path, ops, run)
    calls, expected = selection.usage.calls, estimate_case_count(selection.files)
    with (
        stdout_reserved(json),
        Pool(plan, executor=partial(Bencher, seconds=seconds)) as pool,
        progress(pool.verdicts(selection, expected), expected, "timing") as verdicts,
    ):
        ranked = by_op(Cost(verdict, calls[verdict.id] or 1) for verdict in verdicts)
    costs = list(chain.from_iterable(ranked.values()))
    if json:
        print_json(map(_row, costs))
    else:
        _print(ranked, costs)
    selection.finish(_exit_status(costs))


def _exit_status(costs: list[Cost]) -> int:
    unreadable = [cost.verdict.reason for cost in costs if cost.verdict.cause == "unreadable"]
    complaints = unreadable + ["nothing was timed"] * (not total(costs))
    for complaint in complaints:
        complain(complaint)
    return 1 if any(cost.verdict.fails() for cost in costs) else 2 * bool(complaints)


def _row(cost: Cost) -> dict[str, Any]:
    ours, theirs = cost.ours, cost.theirs
    return cost.verdict.row() | {
        "calls": cost.calls,
        "samples": ours and ours.samples,
        "median": ours and ours.median,
        "spread": ours and ours.spread,
        "total": ours and total([cost]),
        "ref_median": theirs and theirs.median,
        "ref_spread": theirs and theirs.spread,
        "speedup": speed_up([cost]),
    }


def _print(ranked: dict[str, list[Cost]], costs: list[Cost]) -> None:
    timed = sorted((cost for cost in costs if cost.ours), key=lambda cost: -total([cost]))
    if timed:
        _print_ops({op: [cost for cost in own if cost.ours] for op, own in ranked.items() if total(own)}, timed)
        _print_cases(timed[:_SHOWN])
        gain = f", and a speed-up of {ratio:.2f}x over the reference" if (ratio := speed_up(timed)) else ""
        calls = count(sum(cost.calls for cost in timed), "call")
        say(f"Timed {len(timed):,} of {count(len(costs), 'case')}: {_Seconds(total(timed))} for {calls}{gain}.")
    _print_problems([cost.verdict for cost in costs])


def _print_ops(ranked: dict[str, list[Cost]], timed: list[Cost]) -> None:
    def row(op: str, own: list[Cost]) -> tuple[object, ...]:
        share = _Share(total(own) / total(timed))
        return op, len(own), sum(cost.calls for cost in own), _Seconds(total(own)), share, _gain(own)

    print_table(("op", "cases", "calls", "total", "share", "speed-up"), map(row, ranked, ranked.values()))
    say("")


def _print_cases(timed: list[Cost]) -> None:
    def row(cost: Cost) -> tuple[object, ...]:
        assert cost.ours
        times = map(_Seconds, (cost.ours.median, cost.ours.spread, total([cost])))
        return cost.verdict.id, cost.calls, *times, _gain([cost]), cost.verdict.status

    print_table(("case", "calls", "median", "spread", "total", "speed-up", "status"), map(row, timed))
    say("")


def _print_problems(verdicts: list[Verdict]) -> None:
    failures = [verdict for verdict in verdicts if verdict.status in FAILURES]
    for verdict in failures[:_SHOWN]:
        say(f"{verdict.status.upper()} {verdict.id}", f"  {verdict.reason}")
    if len(failures) > _SHOWN:
        say(f"... and {count(len(failures) - _SHOWN, 'more failure')}; --json lists them all")
    for reason, cases in Counter(v.reason for v in verdicts if v.status == "skipped").most_common(_SHOWN):
        say(f"{cases:,} skipped: {reason}")


def _gain(costs: list[Cost]) -> str:
    return f"{ratio:.2f}x" if (ratio := speed_up(costs)) else "-"


class _Seconds(float):
    def __str__(self) -> str:
        scale, unit = (1, "s") if self >= 1 else (1e3, "ms") if self >= 1e-3 else (1e6, "us")
        return f"{self * scale:,.1f} {unit}"


class _Share(float):
    def __str__(self) -> str:
        return f"{100 * self:.0f}%"
