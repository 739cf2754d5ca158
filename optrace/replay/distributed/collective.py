"""A collective case as one rank sees it: its own inputs, and its own part of the reference's answer."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import xxhash
from msgspec import json
from msgspec.structs import replace

from optrace.formats.golden import with_golden
from optrace.formats.suite import usual_range
from optrace.model.distributions import Constant
from optrace.model.errors import Unsupported
from optrace.model.record import Node, Tensor
from optrace.replay.calling.placement import Widened
from optrace.replay.checking.observation import Observed, Output
from optrace.replay.trial import Trial
from optrace.store.case import Case

FRAMEWORK = "torch"  # whose process groups collective cases run on

_RANK = re.compile(r"result\[(\d+)\](.*)", re.DOTALL)


def shares(case: Case, golden: Path | None = None) -> list[Case]:
    """The case on each of its ranks, with that rank's values. An ordinary case has one."""
    ranks = range(case.record.world_size or 1)
    if golden and case.in_suite:
        return [with_golden(case, golden, rank) for rank in ranks]
    return [_seeded(case, rank) for rank in ranks] if case.record.world_size else [case]


def _seeded(case: Case, rank: int) -> Case:
    def seeded(name: str, tensor: Tensor) -> Tensor:
        distribution = tensor.distribution or usual_range(tensor.dtype)
        if isinstance(distribution, Constant):
            return tensor
        seed = xxhash.xxh3_64_intdigest(json.encode([case.op, name, tensor.shape, distribution.seed, rank]))
        return replace(tensor, distribution=replace(distribution, seed=seed))

    tensors = {name: seeded(name, tensor) for name, tensor in case.record.tensors.items()}
    return Case(replace(case.record, tensors=tensors), case.path, case.id, case.in_suite)


def gathered(ranks: Sequence[Case]) -> Case:
    """The case that a reference gets: in place of each tensor, the list of all ranks' values."""
    first = ranks[0]

    def listed(node: Node) -> Node:
        match node:
            case {"tensor": str(name)} if name in first.record.tensors:
                return [{"tensor": f"{name}@{rank}"} for rank in range(len(ranks))]
            case dict():
                return {key: listed(item) for key, item in node.items()}
            case list():
                return [listed(item) for item in node]
        return node

    tensors = {
        f"{name}@{rank}": replace(tensor, group=tensor.group and f"{tensor.group}@{rank}")
        for rank, share in enumerate(ranks)
        for name, tensor in share.record.tensors.items()
    }
    trees = {field: listed(getattr(first.record, field)) for field in ("args", "kwargs", "params")}
    return Case(
        replace(first.record, tensors=tensors, outcome=None, **trees), first.path, first.id, source=first.source
    )


def part_of(whole: Observed, rank: int, world_size: int) -> Observed:
    """One rank's part of what a reference returned."""
    parts: dict[str, dict[str, Output]] = {}
    for path, output in whole.result.items():
        if found := _RANK.fullmatch(path):
            parts.setdefault(found[1], {})[f"result{found[2]}"] = output
    if len(parts) != world_size:
        raise Unsupported(f"the reference must return a list with the outputs of each of the {world_size} ranks")
    return Observed(parts[str(rank)])


@dataclass
class RankTrial(Trial):
    whole: Case
    rank: int

    def run_reference(self, case: Case) -> Observed:
        whole = Widened(self.whole, case.nudge) if isinstance(case, Widened) else self.whole
        return part_of(super().run_reference(whole), self.rank, self.case.record.world_size)
