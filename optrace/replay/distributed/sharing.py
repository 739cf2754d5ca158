"""Splitting a corpus (a set of cases) among the copies of a command, and merging their verdicts.

A launcher such as torchrun starts several copies of the command. A copy's *rank* is its number. A *collective* case is
one that all the copies run together. `LaunchedProcesses.gather_from_all` sends a value, and returns the values of all
copies by rank.
"""

from collections.abc import Iterable

from optrace.model.errors import UsageError
from optrace.replay.checking.verdict import Verdict
from optrace.replay.distributed.launch import LaunchedProcesses
from optrace.store.case import Case
from optrace.store.case_file import encode_json
from optrace.store.files import digest


class SharedCorpus:
    """The cases that every copy has. Each ordinary case runs on one copy, and each collective case runs on all."""

    def __init__(self, launch: LaunchedProcesses, cases: Iterable[Case]) -> None:
        self._launch = launch
        self._cases = list(cases)
        self._check_that_all_have_the_same_cases()

    def own_cases(self) -> list[Case]:
        """Return the cases that this copy runs."""
        return [self._cases[position] for position in self._positions_for(self._launch.rank)]

    def merge(self, own_verdicts: list[Verdict]) -> list[Verdict]:
        """Given the verdicts on `own_cases`, return the verdicts of all copies, in the order of the corpus."""
        by_position: dict[int, Verdict] = {}
        for rank, verdicts in enumerate(self._launch.gather_from_all(own_verdicts, list[Verdict])):
            by_position.update(zip(self._positions_for(rank), verdicts, strict=True))
        return [by_position[position].for_case(case) for position, case in enumerate(self._cases)]

    def _positions_for(self, rank: int) -> list[int]:
        """Return the positions of the cases that the copy of this rank runs. The copies take ordinary cases in turn."""
        # Only a collective case has a world size.
        ordinary = [position for position, case in enumerate(self._cases) if not case.record.world_size]
        collective = [position for position, case in enumerate(self._cases) if case.record.world_size]
        return ordinary[rank :: self._launch.process_count] + collective

    def _check_that_all_have_the_same_cases(self) -> None:
        case_digests = [digest(encode_json([case.id, case.record])) for case in self._cases]
        corpus_digests = self._launch.gather_from_all(digest("".join(case_digests).encode()), str)
        for rank, corpus_digest in enumerate(corpus_digests):
            if corpus_digest != corpus_digests[0]:
                raise UsageError(f"ranks 0 and {rank} see different cases; give every machine the same files")
