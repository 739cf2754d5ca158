"""Pairing what an implementation gave with what was expected, and the checks that come before values."""

from typing import NamedTuple

import numpy as np

from optrace.metrics.error_map import error_map
from optrace.metrics.judge import judge
from optrace.model.dtypes import DTYPES, numpy_dtype
from optrace.replay.calling.placement import input_values
from optrace.replay.calling.poison import is_unmistakable, still_poisoned
from optrace.replay.checking.observation import Observed, Output
from optrace.replay.checking.verdict import Verdict
from optrace.runtime.memory import storage_groups
from optrace.store.case import Case

_WRITTEN = {"out", "inout"}


class Mismatch(Exception):
    """Ends the judging early, with its verdict."""

    def __init__(self, verdict: Verdict) -> None:
        self.verdict = verdict


class Match(NamedTuple):
    name: str
    actual: Output
    expected: Output


def match_results(actual: Observed, expected: Observed) -> list[Match]:
    """Pair the results' leaves by path. Tuples, lists and named tuples are alike, and pair by position."""
    ours, theirs = actual.result, expected.result
    if ours.keys() == theirs.keys():
        return [Match(path, ours[path], theirs[path]) for path in theirs]
    if not theirs and all(output.is_argument for output in ours.values()):
        return []  # an in-place kernel that hands its buffer back
    if len(ours) == len(theirs) and not all(any("." in path for path in side) for side in (ours, theirs)):
        return [Match(path, output, theirs[path]) for path, output in zip(theirs, ours.values(), strict=True)]
    raise Mismatch(Verdict("fail", f"returned {_outline(ours)}, expected {_outline(theirs)}", cause="structure"))


def _outline(result: dict[str, Output]) -> str:
    shown = [f"{path.removeprefix('result')} {output}".strip() for path, output in result.items()]
    return ", ".join(shown[:6] + ["..."] * (len(shown) > 6)) or "nothing"


def match_inputs(case: Case, actual: Observed, expected: Observed, is_known: bool) -> list[Match]:
    """The inputs that either side changed. `is_known` says whether `expected` lists all that should change."""
    matches = []
    for name in actual.changed | expected.changed:
        tensor, roles = case.record.tensors[name], _roles_in_its_memory(case, name)
        shares_an_output = is_known and "scratch" not in roles and roles & _WRITTEN
        if name in expected.changed or tensor.role in _WRITTEN or shares_an_output:
            ours = actual.changed.get(name) or _unchanged(case, name, True)
            matches.append(Match(name, ours, expected.changed.get(name) or _unchanged(case, name, is_known)))
        elif (is_known or tensor.role == "in") and not roles & {*_WRITTEN, "scratch"}:
            raise Mismatch(Verdict("fail", f"the input {name} changed, and should not have", cause="input changed"))
    return matches


def match_stored(actual: Observed, expected: Observed) -> list[Match]:
    """What should have been put into the arguments. An implementation may keep more there, such as a cache."""
    for path in expected.stored.keys() - actual.stored.keys():
        raise Mismatch(Verdict("fail", f"{path} was not set, expected {expected.stored[path]}", cause="structure"))
    return [Match(path, actual.stored[path], output) for path, output in expected.stored.items()]


def _unchanged(case: Case, name: str, is_known: bool) -> Output:
    tensor = case.record.tensors[name]
    if is_known and tensor.role != "out":
        return Output(tensor, input_values(case, name), declared=tensor)
    return Output(tensor, missing="its values after the call were not kept", declared=tensor)


def _roles_in_its_memory(case: Case, name: str) -> set[str | None]:
    group = next(group for group in storage_groups(case.record.tensors) if name in group)
    return {tensor.role for tensor in group.values()}


def check_dtype(match: Match, may_be_narrower: str | None = None) -> None:
    """`may_be_narrower` is a float dtype that passes in place of a wider one."""
    name, actual, expected = match
    if not (actual.tensor and expected.tensor) or actual.is_python_number or expected.is_python_number:
        return
    ours, theirs = DTYPES[actual.tensor.dtype], DTYPES[expected.tensor.dtype]
    is_narrower = may_be_narrower and ours.kind == theirs.kind and theirs.eps < ours.eps <= DTYPES[may_be_narrower].eps
    if numpy_dtype(ours.name) != numpy_dtype(theirs.name) and not is_narrower:
        raise Mismatch(Verdict("fail", f"{name} is {actual}, expected {expected}", cause="dtype"))


def check_shape(match: Match) -> None:
    name, actual, expected = match
    if (actual.tensor or actual.plain) and (expected.tensor or expected.plain):
        shapes = [output.tensor and output.tensor.shape for output in (actual, expected)]
        if shapes[0] != shapes[1]:
            raise Mismatch(Verdict("fail", f"{name} is {actual}, expected {expected}", cause="shape"))


def check_written(name: str, actual: Output, expected: Output | None = None, maps_errors: bool = False) -> None:
    if actual.array is None or actual.tensor is None:
        return
    dtype = actual.tensor.dtype
    unwritten = still_poisoned(actual.array, dtype)
    if expected is not None and expected.array is not None and expected.array.shape == unwritten.shape:
        with np.errstate(all="ignore"):  # the reference left these too, or the poison is the right answer
            unwritten = unwritten & ~still_poisoned(expected.array.astype(actual.array.dtype), dtype)
    elif not is_unmistakable(dtype):
        return
    if unwritten.any():
        against_none = np.asarray(unwritten), np.zeros_like(unwritten)
        extent = judge(*against_none).reason.partition(";")[0]
        first = [int(i) for i in np.unravel_index(unwritten.argmax(), unwritten.shape)]
        reason = f"{name}: {extent.replace('wrong', 'left unwritten')}; the first is at {first}"
        mapped = error_map(*against_none) if maps_errors else None
        raise Mismatch(Verdict("fail", reason, cause="unwritten", error_map=mapped))


def is_untouched(output: Output) -> bool:
    """Whether an output buffer holds nothing but its poison."""
    if output.array is None or output.declared is None or output.declared.role != "out" or not output.array.size:
        return False
    return is_unmistakable(output.declared.dtype) and bool(still_poisoned(output.array, output.declared.dtype).all())
