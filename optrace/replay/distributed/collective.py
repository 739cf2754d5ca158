"""A collective case: one that several processes (*ranks*) run together, each with its own inputs and outputs.

The kernel runs on each rank. The reference is one plain function: for each input it gets the list of all ranks' values,
and it returns the list of their outputs. A *golden* holds the stored inputs and expected outputs of a case.

An `ObservedCall` holds all that one call returned or changed. A `JsonNode` is an argument as the case file has it, in
JSON. A `Tensor` is a case's description of one tensor. If its values are not stored, its `distribution` says how to
draw them.
"""

import dataclasses
import re
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

import xxhash
from msgspec import json
from msgspec.structs import replace

from optrace.formats.golden import golden_folder, with_golden
from optrace.formats.suite import default_range
from optrace.metrics.default.nudges import InputNudge
from optrace.model.distributions import Constant
from optrace.model.errors import Unsupported
from optrace.model.record import JsonNode, Tensor
from optrace.replay.binding.implementation import Implementation
from optrace.replay.checking.observation import ObservedCall, ObservedValue
from optrace.replay.reference import FunctionReference
from optrace.store.case import Case

_PATH_IN_A_RANKS_RESULT = re.compile(r"result\[(?P<rank>\d+)\](?P<rest>.*)", re.DOTALL)


def cases_by_rank(case: Case, golden: Path | None = None) -> list[Case]:
    """Return the case as each of its ranks gets it: with that rank's golden values, or else with its own seeds.

    `golden` is the folder of goldens. It is only for cases from a suite, which is a JSON file of cases without values.
    """
    ranks = range(case.record.world_size)
    if golden and case.in_suite:
        return [with_golden(case, golden, rank) for rank in ranks]
    # The option `--keep-failed` saved a golden beside the case.
    if not case.in_suite and golden_folder(case.path.parent, case).is_dir():
        return [with_golden(case, case.path.parent, rank) for rank in ranks]
    return [_with_seeds_of_rank(case, rank) for rank in ranks]


def _with_seeds_of_rank(case: Case, rank: int) -> Case:
    """Return the case with seeds that depend on the rank, so that each rank draws other input values."""

    def reseed(name: str, tensor: Tensor) -> Tensor:
        distribution = tensor.distribution or default_range(tensor.dtype)
        if isinstance(distribution, Constant):
            return tensor
        seed = xxhash.xxh3_64_intdigest(json.encode([case.op, name, tensor.shape, distribution.seed, rank]))
        return replace(tensor, distribution=replace(distribution, seed=seed))

    tensors = {name: reseed(name, tensor) for name, tensor in case.record.tensors.items()}
    return dataclasses.replace(case, record=replace(case.record, tensors=tensors))


def gather_ranks(rank_cases: Sequence[Case]) -> Case:
    """Return the case that the reference gets: in place of each input tensor, the list of all ranks' tensors."""
    first_case = rank_cases[0]

    def with_lists(node: JsonNode) -> JsonNode:
        match node:
            case {"tensor": str(name)} if name in first_case.record.tensors:
                return [{"tensor": f"{name}@{rank}"} for rank in range(len(rank_cases))]
            case dict():
                return {key: with_lists(item) for key, item in node.items()}
            case list():
                return [with_lists(item) for item in node]
        return node

    tensors = {}
    for rank, rank_case in enumerate(rank_cases):
        for name, tensor in rank_case.record.tensors.items():
            # `group` names the tensor whose storage this one shares.
            tensors[f"{name}@{rank}"] = replace(tensor, group=f"{tensor.group}@{rank}" if tensor.group else None)
    record = replace(
        first_case.record,
        args=with_lists(first_case.record.args),
        kwargs=with_lists(first_case.record.kwargs),
        params=with_lists(first_case.record.params),
        tensors=tensors,
        outcome=None,
    )
    return dataclasses.replace(first_case, record=record)


def split_by_rank(observation: ObservedCall, world_size: int) -> list[ObservedCall]:
    """Return each rank's part of what the reference returned for all ranks."""
    results: dict[int, dict[str, ObservedValue]] = defaultdict(dict)
    for path, output in observation.returned_values.items():
        if match := _PATH_IN_A_RANKS_RESULT.fullmatch(path):
            results[int(match["rank"])][f"result{match['rest']}"] = output
    if sorted(results) != list(range(world_size)):
        raise Unsupported(f"the reference must return a list with the outputs of each of the {world_size} ranks")
    return [ObservedCall(results[rank]) for rank in range(world_size)]


@dataclasses.dataclass(frozen=True)
class RankReference:
    """The reference of one rank. It runs the reference of all ranks, and keeps this rank's part of the answer."""

    of_all_ranks: FunctionReference  # runs the reference function on the case that `gather_ranks` made
    rank: int

    @property
    def implementation(self) -> Implementation:
        return self.of_all_ranks.implementation

    @property
    def is_builtin(self) -> bool:
        """Whether the reference is a framework's own op, and not a function of the user's."""
        return self.of_all_ranks.is_builtin

    def run(self) -> ObservedCall:
        """Run the reference, and return this rank's part of the answer."""
        return self._own_part(self.of_all_ranks.run())

    def run_in_double(self, nudge: InputNudge | None = None) -> ObservedCall:
        """Return this rank's part of the answer in float64. A nudge changes the inputs slightly first."""
        return self._own_part(self.of_all_ranks.run_in_double(nudge))

    def _own_part(self, observation: ObservedCall) -> ObservedCall:
        return split_by_rank(observation, self.of_all_ranks.case.record.world_size)[self.rank]
