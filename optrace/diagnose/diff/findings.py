"""Where two runs part, and which calls are to blame."""

import re
from collections.abc import Hashable, Iterator
from typing import Literal, NamedTuple, TypeAlias

from optrace.diagnose.diff.align import align
from optrace.diagnose.diff.gaps import Gap, Gaps, coarsest, explains, grown
from optrace.diagnose.operands import Operand, Operands, operands_at
from optrace.diagnose.steps import Step
from optrace.model.criteria import Criteria
from optrace.model.errors import CaseError
from optrace.runtime import adapters
from optrace.runtime.bounded_cache import BoundedCache

Kind: TypeAlias = Literal[
    "same", "close", "unknown", "cause", "inputs", "random", "unexplained", "drift", "inherited", "only_a", "only_b"
]
ORIGINS = ("cause", "inputs", "random", "unexplained")
AGREEMENTS = ("same", "close")

# What these return also depends on the other ranks' inputs.
_COLLECTIVE = re.compile(r"all_?(reduce|gather|to_?all)|reduce_?scatter|broadcast_?(\.|$)|recv", re.IGNORECASE)

Couple: TypeAlias = tuple[str, Operand | None, Operand | None]


class Finding(NamedTuple):
    kind: Kind
    reason: str = ""
    input_error: float = 0.0  # the largest relative one
    output_error: float = 0.0

    @property
    def added_error(self) -> float:
        return self.output_error - self.input_error


class Line(NamedTuple):
    a: Step | None
    b: Step | None
    finding: Finding


def diff(a: list[Step], b: list[Step], criteria: Criteria) -> Iterator[Line]:
    """Every call of both runs, in the order of run B."""
    align(a, b)
    blame, missing = Blame(criteria), _missing(a)
    for step in (None, *b):
        if step is not None:
            yield Line(step.partner, step, blame.of(step.partner, step) if step.partner else Finding("only_b"))
        yield from (Line(lone, None, Finding("only_a")) for lone in missing.get(step, ()))


def _missing(a: list[Step]) -> dict[Step | None, list[Step]]:
    """The calls that only A made, by the call of B after which they are missing."""
    missing: dict[Step | None, list[Step]] = {}
    latest = None
    for step in a:
        if step.partner is None:
            missing.setdefault(latest, []).append(step)
        latest = step.partner or latest
    return missing


class Blame:
    """Follows differences through a run.

    Views and unrecorded code hide where a value came from. So once the runs have parted, any value that differs,
    however slightly, is taken to inherit that, unless it is known to differ by rounding alone.
    """

    def __init__(self, criteria: Criteria) -> None:
        self._criteria = criteria
        self._gaps = Gaps()
        self._parted: set[int] = set()  # the ranks on which a difference has begun
        self._rounded: BoundedCache[int, bool] = BoundedCache(1 << 20)  # values that differ by rounding alone
        self._noise = 0.0  # the largest relative error among them
        self._precision: str | None = None  # the coarsest dtype that one run has used where the other did not
        self._excused: set[tuple[int, int | None]] = set()  # calls inside which a difference was found
        self._findings: BoundedCache[Hashable, Finding] = BoundedCache(1 << 18)

    def of(self, a: Step, b: Step) -> Finding:
        key = (a.path, b.path, a.status, b.status, bool(self._parted))
        finding = self._findings.get(key) or self._findings.put(key, self._examine(a, b))
        if finding.kind in ORIGINS:
            if (b.place.pid, b.number) in self._excused:
                finding = finding._replace(kind="inherited", reason=f"from a call inside it; {finding.reason}")
            elif self._parted - {b.place.rank} and (
                _COLLECTIVE.search(b.place.op) or adapters.is_collective(b.place.op)
            ):
                finding = finding._replace(kind="inherited", reason=f"from another rank; {finding.reason}")
            elif finding.output_error or finding.kind != "inputs":
                self._parted.add(b.place.rank)
        if b.parent is not None and (finding.kind in ORIGINS or (b.place.pid, b.number) in self._excused):
            self._excused.add((b.place.pid, b.parent))
        return finding

    def _examine(self, a: Step, b: Step) -> Finding:
        try:
            ours, theirs = operands_at(a.path), operands_at(b.path)
            if ours and theirs:
                return self._compare(ours, theirs, _endings(a, b, ours, theirs))
            return Finding("unknown", f"its case is missing from {'B' if ours else 'A'}")
        except CaseError as error:
            return Finding("unknown", str(error))

    def _compare(self, a: Operands, b: Operands, ending: Gap | None) -> Finding:
        given, made = _coupled(a.inputs, b.inputs), [] if ending else _coupled(*_outputs(a, b))
        for _, x, y in given + made:
            if x and y and x.tensor and y.tensor and x.tensor.dtype != y.tensor.dtype:
                self._precision = coarsest(self._precision, x.tensor.dtype, y.tensor.dtype)
        inputs = {name: self._gaps.between(x, y, self._criteria, self._precision) for name, x, y in given}
        precision = self._precision if any(gap.error for gap in inputs.values()) else None
        outputs = {name: self._gaps.between(x, y, self._criteria_of(a, x), precision) for name, x, y in made}
        outputs |= {"the call": ending} if ending else {}
        foreign = {name: inputs[name] for name, x, y in given if not self._is_rounding(inputs[name], x, y)}
        kind, reason = self._classify(inputs, foreign, outputs, a.record.random or b.record.random)
        if not foreign and kind in ("close", "drift"):
            for gaps, couples in ((inputs, given), (outputs, made)):
                self._note_rounding(gaps, couples)
        errors = (max((gap.relative for gap in gaps.values()), default=0.0) for gaps in (inputs, outputs))
        return Finding(kind, reason, *errors)

    def _classify(
        self, inputs: dict[str, Gap], foreign: dict[str, Gap], outputs: dict[str, Gap], random: bool
    ) -> tuple[Kind, str]:
        """`foreign` are the inputs that differ by more than rounding, or may do."""
        entered, left = _first(foreign, "differs"), _first(outputs, "differs")
        unknown = _first(inputs, "unknown")
        if foreign and (entered or left):
            return ("inherited", left or entered) if self._parted else ("inputs", entered)
        if not left:
            if unknown := unknown or _first(outputs, "unknown"):
                return "unknown", unknown
            return ("close" if _first(inputs, "close") or any(g.error for g in outputs.values()) else "same"), ""
        if random or unknown:
            return ("random", left) if random else ("unexplained", f"{left}; {unknown}")
        wrong = {name: gap for name, gap in outputs.items() if not explains(inputs.values(), gap)}
        return ("cause", reason) if (reason := _first(wrong, "differs")) else ("drift", left)

    def _is_rounding(self, gap: Gap, a: Operand | None, b: Operand | None) -> bool:
        if not gap.error or (gap.only_cast and gap.state == "close") or _identity(a, b) in self._rounded:
            return True
        return not self._parted and (gap.state == "close" or gap.relative <= min(grown(self._noise), 1))

    def _note_rounding(self, gaps: dict[str, Gap], couples: list[Couple]) -> None:
        for name, a, b in couples:
            if gaps[name].error:
                self._rounded.put(_identity(a, b), True)
                self._noise = max(self._noise, gaps[name].relative)

    def _criteria_of(self, call: Operands, output: Operand | None) -> Criteria:
        return self._criteria or (output and output.tensor and output.tensor.criteria) or call.record.criteria


def _identity(a: Operand | None, b: Operand | None) -> int:
    return hash((a and a.content, b and b.content))


def _first(gaps: dict[str, Gap], state: str) -> str:
    return next((f"{name}: {gap.reason}" for name, gap in gaps.items() if gap.state == state), "")


def _coupled(a: dict[str, Operand], b: dict[str, Operand]) -> list[Couple]:
    """By name, and else by position: a port may name its parameters otherwise. Options of one side only are its own."""
    couples: list[Couple] = [(name, a[name], b[name]) for name in a if name in b]
    ours, theirs = ([name for name in own if name not in other] for own, other in ((a, b), (b, a)))
    if len(ours) != len(theirs):
        is_data = re.compile(r"^result|\[").search
        ours, theirs = ([n for n in names if own[n].tensor or is_data(n)] for names, own in ((ours, a), (theirs, b)))
    if len(ours) == len(theirs):
        return couples + [(name, a[name], b[other]) for name, other in zip(ours, theirs, strict=True)]
    return couples + [(name, a.get(name), b.get(name)) for name in ours + theirs]


def _outputs(a: Operands, b: Operands) -> tuple[dict[str, Operand], dict[str, Operand]]:
    """An input that only one run changed is, in the other, as it was."""
    ours, theirs = (
        {name: own.inputs[name] for name in other.outputs if name in own.inputs} | own.outputs
        for own, other in ((a, b), (b, a))
    )
    return ours, theirs


def _endings(a: Step, b: Step, ours: Operands, theirs: Operands) -> Gap | None:
    """How the calls differ if either did not return."""
    if a.status == b.status == "ok":
        return None
    if a.status == b.status == "unfinished":
        return Gap("unknown", "never finished in either run")
    first, second = _ending(a, ours), _ending(b, theirs)
    if first.partition(":")[0] == second.partition(":")[0]:  # a message may quote an address or a rounded value
        return Gap("same")
    return Gap("differs", f"in A it {first}; in B it {second}", float("inf"))


def _ending(step: Step, call: Operands) -> str:
    if step.status == "raised":
        return f"raised {call.record.outcome and call.record.outcome.raised}"
    return "returned" if step.status == "ok" else "never finished"
