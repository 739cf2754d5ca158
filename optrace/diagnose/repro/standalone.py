"""What `repro.py` runs: replay's own executor, on stored answers in place of the reference."""

import argparse
import json
import multiprocessing
import os
import sys
from collections.abc import Sequence
from dataclasses import dataclass, field
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
from msgspec.structs import replace

import optrace
from optrace.diagnose.repro.bits import BitsJudge
from optrace.diagnose.repro.expected import CASE_FILE, EXPECTED_FILE, Expected, Leaf
from optrace.model.dtypes import numpy_dtype
from optrace.model.elements import Array
from optrace.model.errors import OptraceError, Unsupported
from optrace.model.record import Record, Tensor
from optrace.replay.binding.implementation import Implementation
from optrace.replay.calling.placement import Widened, placed
from optrace.replay.checking.observation import Observed, Output
from optrace.replay.checking.verdict import Verdict
from optrace.replay.executor import Executor
from optrace.replay.plan import Plan
from optrace.replay.trial import Stage, Trial
from optrace.replay.workers.worker import Worker, death_verdict
from optrace.store.case import Case


@dataclass(frozen=True, repr=False)
class StoredCase(Case):
    expected: Expected = field(default_factory=Expected)

    def read_input(self, name: str) -> Array:
        tensor = self.record.tensors[name]
        if tensor.role == "out" and not tensor.has_values:
            return np.zeros(tensor.shape, numpy_dtype(tensor.dtype))
        return self.read_tensor(name, replace(tensor, values=self.expected.generated.get(name, tensor.values)))

    @property
    def has_values(self) -> bool:
        """Whether there is something to compare a result with."""
        recorded = self.record.has_exact_inputs and any(tensor.has_values for tensor in self.record.outputs.values())
        return (recorded or self.expected.answer is not None) and not (self.record.random or self.record.uninitialised)


class _StoredTrial(Trial):
    case: StoredCase
    judge_type = BitsJudge

    def run_reference(self, case: Case) -> Observed:
        expected = self.case.expected
        answer = expected.precise.get(str(case.nudge)) if isinstance(case, Widened) else expected.answer
        if answer is None:
            raise Unsupported("the reference gave no answer in double precision")
        return Observed(
            {path: self._output(path, leaf) for path, leaf in answer.result.items()},
            {name: self._output(name, leaf, case.record.tensors[name]) for name, leaf in answer.changed.items()},
            stored={path: self._output(path, leaf) for path, leaf in answer.stored.items()},
        )

    def _output(self, name: str, leaf: Leaf, declared: Tensor | None = None) -> Output:
        array = self.case.read_tensor(name, leaf.tensor) if leaf.tensor and leaf.tensor.has_values else None
        return Output(leaf.tensor, array, leaf.plain, leaf.missing, leaf.is_python_number, declared=declared)


class _StoredExecutor(Executor):
    def trial(self, case: Case) -> Trial:
        assert isinstance(case, StoredCase)
        kernel = self.implementation(case)
        for tensor in placed(case.record.tensors, kernel.framework, kernel.likely_framework, None).values():
            if tensor.framework == "numpy" and numpy_dtype(tensor.dtype).names:
                raise Unsupported(f"a NumPy array of {tensor.dtype} needs ml_dtypes, which is not installed")
        stored = Implementation(None, is_builtin=case.expected.is_builtin) if case.expected.answer else None
        return _StoredTrial(case, kernel, stored, self.plan, self._enter)


class Repro:
    """The case in `folder`, and the modules in which to find its kernel. `options` are those of a `Plan`."""

    def __init__(self, folder: Path, impl: Sequence[str] = (), **options: Any) -> None:
        record = msgspec.json.decode((folder / CASE_FILE).read_bytes(), type=Record)
        expected = msgspec.json.decode((folder / EXPECTED_FILE).read_bytes(), type=Expected)
        self.case = StoredCase(record, folder / CASE_FILE, record.op, expected=expected)
        self._impl, self._options = [_located(name, folder.parent) for name in impl], options
        sys.modules["optrace"] = optrace  # this copy must hear a kernel's `implements` and `Unsupported`

    def main(self) -> int:
        """Print the verdict, and return the exit status."""
        parser = argparse.ArgumentParser(description="Exits with 1 while the failure is there, and 0 once it is not.")
        parser.add_argument("impl", nargs="*", help="a module or .py file with the kernel, in place of the script's")
        parser.add_argument("--no-isolate", action="store_true", help="run in this process, as for a debugger")
        parser.add_argument("--json", action="store_true", help="print the verdict as one line of JSON")
        given = parser.parse_args()
        plan = Plan(tuple(given.impl or self._impl), **self._options)
        verdict = self._verdict(plan) if given.no_isolate else self._isolated(plan)
        text = ": ".join(filter(None, (f"{verdict.status.upper()} {self.case.op}", verdict.reason)))
        print(json.dumps(verdict.row()) if given.json else "".join(c if c.isprintable() else "?" for c in text))
        is_fixed = verdict.passed or (verdict.status == "ran" and not self.case.has_values)
        return 0 if is_fixed else 1 if verdict.fails() else 2

    def _verdict(self, plan: Plan, worker: Worker | None = None) -> Verdict:
        try:
            return worker.run([self.case])[0] if worker else _StoredExecutor(plan).verdict(self.case)
        except OptraceError as error:
            return Verdict("skipped", str(error))

    def _isolated(self, plan: Plan) -> Verdict:
        """In a child, so that a crash, a hang and even an `exit(0)` are reported as failures."""
        context = multiprocessing.get_context("fork")
        progress: Any = context.RawArray("i", 1)
        receiver, sender = context.Pipe(duplex=False)
        child = context.Process(target=self._serve, args=(plan, progress, sender))
        child.start()
        sender.close()
        try:
            verdict: Verdict = receiver.recv()
        except EOFError:
            child.join()
            return death_verdict(child.exitcode or 0, Stage(progress[0]), plan.timeout)
        child.kill()
        return verdict

    def _serve(self, plan: Plan, progress: Any, sender: Connection) -> None:
        sender.send(self._verdict(plan, Worker(plan, progress, _StoredExecutor)))


def _located(name: str, home: Path) -> str:
    """Whoever is sent the script has the kernel beside it, not where it was written."""
    beside = home / os.path.basename(name)
    return str(beside) if not os.path.exists(name) and beside.is_file() else name
