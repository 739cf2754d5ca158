"""Sharing a corpus among the members of a team, and merging their verdicts."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from optrace.metrics.error_map import ErrorMap
from optrace.model.errors import UsageError
from optrace.replay.checking.verdict import Verdict
from optrace.replay.distributed.launch import Team
from optrace.store.case import Case
from optrace.store.case_file import encode_json
from optrace.store.files import digest


@dataclass(slots=True, repr=False)
class Sent(Verdict):
    """What a verdict is decoded as, when it comes from another member."""

    error_map: ErrorMap | None = None


class Share:
    """One member's part of the cases: every n-th ordinary one, and each collective one, which takes them all."""

    def __init__(self, team: Team, cases: Iterable[Case]) -> None:
        self._team = team
        self._cases = list(cases)
        corpus = digest("".join(digest(encode_json([case.id, case.record])) for case in self._cases).encode())
        seen = team.gather(corpus, str)
        if others := [rank for rank in range(team.size) if seen[rank] != seen[0]]:
            raise UsageError(f"ranks 0 and {others[0]} see different cases; give every machine the same files")
        self._ordinary = [i for i, case in enumerate(self._cases) if not case.record.world_size]
        self._collective = [i for i, case in enumerate(self._cases) if case.record.world_size]

    def _positions(self, rank: int) -> list[int]:
        return self._ordinary[rank :: self._team.size] + self._collective

    def __len__(self) -> int:
        return len(self._positions(self._team.rank))

    def __iter__(self) -> Iterator[Case]:
        return (self._cases[position] for position in self._positions(self._team.rank))

    def merged(self, own: list[Verdict]) -> list[Verdict]:
        """All members' verdicts, in the order of the corpus."""
        by_position: dict[int, Verdict] = {}
        for rank, verdicts in enumerate(self._team.gather(own, list[Sent])):
            by_position |= zip(self._positions(rank), verdicts, strict=True)
        return [by_position[position].of(case) for position, case in enumerate(self._cases)]
