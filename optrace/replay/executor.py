"""The one way in which a case is run, whoever asks: replay, pytest, reduce, bench or golden."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache

from optrace.model.errors import CaseError, Unsupported
from optrace.replay.binding.implementation import Implementation
from optrace.replay.binding.lookup import Library, NotImplementedHere
from optrace.replay.checking.verdict import Verdict
from optrace.replay.plan import Plan
from optrace.replay.trial import Stage, Trial
from optrace.runtime import adapters
from optrace.runtime.adapters import builtins_of
from optrace.store.case import Case


class Executor:
    """Runs cases in this process. `enter` is told each stage as it begins."""

    def __init__(
        self,
        plan: Plan,
        enter: Callable[[Stage], None] = lambda _: None,
        implementations: Library | None = None,
        references: Library | None = None,
    ) -> None:
        self.plan = plan
        self._enter = enter
        self._implementations = implementations or Library(plan.impl)
        self._references = references or Library(plan.ref)

    def verdict(self, case: Case) -> Verdict:
        try:
            trial = self.trial(case)
            verdict = trial.verdict()
            verdict.lacks_reference = bool(self._references) and (not trial.reference or trial.reference.is_builtin)
        except NotImplementedHere as error:
            verdict = Verdict("error" if case.in_suite else "skipped", str(error), cause="not implemented")
        except Unsupported as error:
            verdict = Verdict("skipped", str(error))
        except CaseError as error:
            verdict = Verdict("skipped", str(error), cause="unreadable")
        return verdict.of(case)

    def trial(self, case: Case) -> Trial:
        if case.record.world_size:
            raise Unsupported("a collective case needs its ranks: run it with optrace replay or pytest --optrace-cases")
        ready = self.prepared(case)
        return Trial(ready, self.implementation(ready), self.reference(ready), self.plan, self._enter)

    def prepared(self, case: Case) -> Case:
        """The case with what its framework knows of a built-in op, such as which indices are valid."""
        builtins = builtins_of(case.op)
        if builtins is None:
            return case
        with case.errors_as_unreadable():
            return replace(case, record=builtins.prepare(case.record))

    def implementation(self, case: Case) -> Implementation:
        if self._implementations:
            return self._implementations.find(case.record)
        if builtins_of(case.op):
            return _builtin(case.op)
        for tensor in case.record.tensors.values():
            adapters.load(tensor.framework or "numpy")  # if it is not installed, that is the better reason
        raise NotImplementedHere(f"{case.op} needs an implementation: pass --impl")

    def reference(self, case: Case) -> Implementation | None:
        """`--ref` if it has the op. Else, for a built-in op with no recorded values, that op on the CPU."""
        record = case.record
        has_values = (
            record.has_exact_inputs and case.status == "ok" and all(t.has_values for t in record.outputs.values())
        )
        if self._references:
            try:
                return self._references.find(record)
            except NotImplementedHere as error:
                if case.in_suite and not has_values:
                    raise NotImplementedHere(f"in the reference, {error}") from None
        if builtins_of(case.op) and not (has_values and record.outputs):
            with suppress(Unsupported):
                return _builtin(case.op)
        return None


@lru_cache(4096)
def _builtin(op: str) -> Implementation:
    builtins = builtins_of(op)
    assert builtins
    return Implementation(builtins.function(op), is_builtin=True)
