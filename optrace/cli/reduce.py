"""`optrace reduce`."""

import shlex
from pathlib import Path
from typing import Annotated

from typer import Option

from optrace.cli.options import Compile, CriteriaText, Device, Impl, Json, OneCase, Ops, Ref, Timeout
from optrace.cli.output import count, print_json, say, stdout_reserved
from optrace.cli.selection import one_case
from optrace.diagnose.reduce.search import Reduction, reduce_case
from optrace.model.criteria import parse_criteria
from optrace.model.nodes import format_node
from optrace.replay.plan import Plan
from optrace.store.case import Case

_READABLE_ELEMENTS = 1000


def command(
    case: OneCase,
    output: Annotated[Path, Option("-o", "--output", metavar="DIR", help="The folder to write the small case to.")],
    impl: Impl = None,
    ref: Ref = None,
    ops: Ops = None,
    device: Device = None,
    compile: Compile = False,
    criteria: CriteriaText = None,
    budget: Annotated[float, Option(min=0, metavar="SECONDS", help="Stop here, with the smallest case so far.")] = 60,
    timeout: Timeout = 10,
    json: Json = False,
) -> None:
    """Find the smallest case that still fails in the same way."""
    plan = Plan(tuple(impl or ()), tuple(ref or ()), device, compile, parse_criteria(criteria), timeout)
    large = one_case(case, ops)
    output.mkdir(parents=True, exist_ok=True)  # a folder that cannot be made should not cost a whole search
    with stdout_reserved(json):
        reduction = reduce_case(large, plan, budget)
    small = reduction.case.save(output, "numbers" if _elements(reduction.case) <= _READABLE_ELEMENTS else "auto")
    if json:
        sizes = {"elements_before": _elements(large), "elements": _elements(small), "runs": reduction.runs}
        found = {"needs": reduction.needs, "finished": reduction.is_finished and reduction.is_steady}
        print_json([reduction.verdict.of(small).row() | sizes | found])
    else:
        _print(large, small, reduction)
        flags = [*(f"--impl={m}" for m in plan.impl), *(f"--ref={m}" for m in plan.ref)]
        flags += [f"--{name}={value}" for name, value in (("device", device), ("criteria", criteria)) if value]
        flags += ["--compile"] * compile + [f"--timeout={timeout:g}"] * (reduction.verdict.cause == "timeout")
        say("", f"Next: optrace repro {shlex.join([str(small.path), *flags])} -o repro")


def _elements(case: Case) -> int:
    return sum(tensor.count for tensor in case.record.tensors.values())


def _plain_arguments(case: Case) -> list[tuple[str, str]]:
    return [(name, format_node(node)) for name, node in (*case.record.named_arguments, *case.record.params.items())]


def _print(large: Case, small: Case, reduction: Reduction) -> None:
    sizes = f"from {count(_elements(large), 'element')} to {_elements(small):,}"
    say(f"{large.op}: {sizes}, in {count(reduction.runs, 'run')}")
    say(*(f"  {name}: {large.record.tensors[name]} -> {tensor}" for name, tensor in small.record.tensors.items()))
    for before, after in zip(_plain_arguments(large), _plain_arguments(small), strict=True):
        if before != after:
            say(f"  {before[0]}: {before[1]} -> {after[1]}")
    say(f"{reduction.verdict.status.upper()} {small.path}", f"  {reduction.verdict.reason}")
    if reduction.needs:
        say("", f"The failure {'; '.join(reduction.needs)}.")
    if not reduction.is_finished:
        say("", "The time ran out, so a smaller case may fail too: reduce this one, or raise --budget.")
    if not reduction.is_steady:
        say("", "Smaller cases failed after other calls, but not alone: the kernel keeps state, or fails by chance.")
    if not reduction.has_reference:
        say("", "No reference has said that this input is valid; equal sizes were kept equal.")
