"""Asking whether a draft is valid, and whether it still fails in the same way, until time runs out."""

import re
import time
from collections.abc import Hashable

from msgspec.structs import replace

from optrace.diagnose.reduce.probe import Acceptance, Probe, Question
from optrace.diagnose.variants.variant import Variant
from optrace.model.elements import best_order, pack
from optrace.model.record import Values
from optrace.replay.checking.verdict import Verdict
from optrace.replay.workers.pool import Pool
from optrace.store.case import Case
from optrace.store.case_file import render_head
from optrace.store.files import digest


class OutOfTime(Exception):
    pass


def kind_of(verdict: Verdict) -> Hashable:
    """What two failures share if they are the same one. Sizes, positions and magnitudes do not count."""
    if verdict.status == "error":  # the exception's class, and the line that raised it
        return tuple(re.findall(r"^[\w.]+|\([^()]*:\d+\)$", verdict.reason))
    return verdict.status, verdict.cause, verdict.reason if verdict.cause == "signal" else ""


class Oracle:
    """`best` is the latest draft that failed as the first one did, and `verdict` is the verdict on it."""

    def __init__(self, pool: Pool, case: Case, first: Acceptance, deadline: float) -> None:
        assert first.record
        self._pool, self._case, self._first, self._deadline = pool, case, first, deadline
        self._answers: dict[Hashable, Verdict] = {}
        self.has_reference = first.has_reference
        self.patience: float | None = None
        self.runs = 0
        self.earlier: list[Variant] = []  # each was the best once
        self.best = Variant.of(
            Case(replace(first.record, outcome=case.record.outcome), case.path, case.id), first.needs_outputs
        )
        self.verdict = self.ask(self.best, "fails")

    def accepts(self, draft: Variant) -> bool:
        """PyTorch resizes an `out=` of the wrong shape, where it might have refused it."""
        self._check_time()
        answer = self.ask(draft, "accepts")
        return isinstance(answer, Acceptance) and answer.resized <= self._first.resized

    def judge(self, draft: Variant) -> Verdict:
        self._check_time()
        return self.ask(draft, "fails")

    def takes(self, draft: Variant) -> bool:
        """Whether the draft fails in the same way, in which case it is now the best."""
        verdict = self.judge(draft)
        is_alike = kind_of(verdict) == kind_of(self.verdict) and self.accepts(draft)
        if is_alike:
            self.earlier.append(self.best)
            self.best, self.verdict = draft, verdict
        return is_alike

    def ask(self, draft: Variant, question: Question) -> Verdict:
        probe = self.probe(draft, question)
        shapes = tuple(draft.shapes.values())
        key = (question, self.patience, render_head(probe.record), shapes, *map(digest, probe.data.values()))
        if key not in self._answers:
            self.runs += question == "fails"
            self._answers[key] = self._pool.verdict(probe)
        return self._answers[key]

    def probe(self, draft: Variant, question: Question) -> Probe:
        tensors, data = dict(draft.record.tensors), {}
        for name, values in draft.settled_values().items():
            order = best_order(tensors[name])
            data[name] = pack(values, tensors[name], order)
            tensors[name] = replace(tensors[name], values=Values(file=name, order=order))
        record = replace(draft.record, tensors=tensors)
        return Probe(
            record,
            self._case.path,
            self._case.id,
            data=data,
            question=question,
            uses_reference=self.has_reference,
            patience=self.patience,
        )

    def _check_time(self) -> None:
        if time.monotonic() > self._deadline:
            raise OutOfTime
