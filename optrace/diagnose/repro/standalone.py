"""What `repro.py` runs: it judges the kernel as `optrace replay` does, with saved answers in place of the reference.

`repro.py` is a script that shows a kernel's failure where optrace is not installed. A zip archive beside it holds a
copy of this module, and of all that it imports. The *reference* is the trusted function with which the kernel is
compared. `Expectations` has its answers, which were saved when the script was written.

An `Executor` has imported the user's kernel and reference, and runs cases in its own process. A `Trial` holds one case
with its kernel and its reference. A `WorkerDeath` is returned in place of a result if the worker process crashed or
hung. An *adapter* connects optrace to a framework, and a hardware vendor may supply its own.
"""

import argparse
import json
import os
import sys
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import msgspec

from optrace import adapter_api as adapter_api  # A vendor's adapter may import it.
from optrace.diagnose.repro.expected import CASE_FILE, EXPECTED_FILE, Expectations
from optrace.diagnose.repro.narrow_floats import judge_arrays_of_bits
from optrace.diagnose.repro.saved import SavedGradientReference, SavedInputs, SavedReference
from optrace.model import protocols as protocols  # A vendor's adapter may import it.
from optrace.model.dtypes import numpy_dtype
from optrace.model.errors import OptraceError, Unsupported
from optrace.model.record import Record
from optrace.replay.binding.implementation import Implementation
from optrace.replay.calling.placement import place_for_implementation
from optrace.replay.checking.verdict import Verdict
from optrace.replay.executor import Executor
from optrace.replay.options import ReplayOptions
from optrace.replay.trial import Trial
from optrace.replay.workers.death import WorkerDeath
from optrace.replay.workers.pool import WorkerPool
from optrace.store.case import Case


class Repro:
    """The case that is saved in `folder`, and the modules in which to find its kernel (`impl`).

    `grad` insists on checking gradients. `options` are further fields of `ReplayOptions`, such as the device.
    """

    def __init__(self, folder: Path, impl: Sequence[str] = (), grad: bool = False, **options: Any) -> None:
        record = msgspec.json.decode((folder / CASE_FILE).read_bytes(), type=Record)
        self._expectations = msgspec.json.decode((folder / EXPECTED_FILE).read_bytes(), type=Expectations)
        self.case = Case(record, folder / CASE_FILE, record.op, source=SavedInputs(self._expectations.generated_inputs))
        self._impl = [_locate_kernel_file(name, folder.parent) for name in impl]
        self._options: dict[str, Any] = options | {"requires_gradients": grad}
        _register_copy_as_optrace()

    def main(self) -> int:
        """Print the verdict, and return the exit status."""
        arguments = _parse_arguments()
        replay_options = ReplayOptions(tuple(arguments.impl or self._impl), **self._options)
        verdict = self._judge(replay_options, isolates=not arguments.no_isolate)
        if arguments.json:
            print(json.dumps(verdict.json_row() | {"cause": verdict.cause}))
        else:
            text = verdict.with_headline(f"{verdict.status.upper()} {self.case.op}")
            print("".join(char if char.isprintable() else "?" for char in text))
        # The status "ran" means that the kernel returned, but nothing showed whether its values are right.
        if verdict.passed or (verdict.status == "ran" and not self._has_expected_values()):
            return 0
        return 1 if verdict.fails_the_command() else 2

    def _judge(self, replay_options: ReplayOptions, isolates: bool) -> Verdict:
        """Return the verdict. `isolates` uses a child process, so a crash, a hang and even `exit(0)` are failures."""
        job = partial(_judge_by_saved_answers, self._expectations)
        try:
            if not isolates:
                return job(Executor(replay_options), self.case)
            with WorkerPool(replay_options, start_method="fork") as pool:
                result = pool.run(job, self.case)
        except OptraceError as error:
            return Verdict("skipped", str(error))
        return result.verdict() if isinstance(result, WorkerDeath) else result

    def _has_expected_values(self) -> bool:
        """Return whether there are values with which the kernel's results can be compared."""
        record = self.case.record
        # The op draws random numbers, or returns memory that it has not written, as `empty` does.
        if record.random or record.uninitialised:
            return False
        # Recorded outputs are of use only if the inputs are exactly the recorded ones.
        has_recorded_outputs = any(tensor.has_values for tensor in record.outputs.values())
        return self._expectations.reference_call is not None or (record.has_exact_inputs and has_recorded_outputs)


def _register_copy_as_optrace() -> None:
    """Make `import optrace` give the archive's copy, in a kernel's module and in a vendor's adapter.

    Both may use `@optrace.implements` and `optrace.Unsupported`, and those must be the same objects that this copy of
    optrace looks for.
    """
    copy = __name__.removesuffix(".diagnose.repro.standalone")
    for name, module in list(sys.modules.items()):
        if name == copy or name.startswith(f"{copy}."):
            sys.modules["optrace" + name.removeprefix(copy)] = module


def _parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description="Exits with 1 while the failure is there, and 0 once it is not.")
    parser.add_argument("impl", nargs="*", help="a module or .py file with the kernel, in place of the script's")
    parser.add_argument("--no-isolate", action="store_true", help="run in this process, as for a debugger")
    parser.add_argument("--json", action="store_true", help="print the verdict as one line of JSON")
    return parser.parse_args()


def _judge_by_saved_answers(expectations: Expectations, executor: Executor, case: Case) -> Verdict:
    kernel = executor.find_kernel(case)
    _check_that_numpy_has_the_dtypes(case.record, kernel)
    saved = SavedReference(case, expectations)
    reference = saved if expectations.reference_call else None
    replay_options = replace(executor.options, reference_names=expectations.reference_names)
    trial = Trial(
        case,
        kernel,
        reference,
        replay_options,
        executor.stage_monitor,
        # This comparison also takes bfloat16 and 8-bit floats that are held as integers, for lack of ml_dtypes.
        judge_arrays=judge_arrays_of_bits,
        float64_only_reference=saved,
    )
    if expectations.gradients:
        trial.substitute_gradient_reference = SavedGradientReference(case, expectations)
    return trial.run_and_judge().for_case(case)


def _check_that_numpy_has_the_dtypes(record: Record, kernel: Implementation) -> None:
    # `place_for_implementation` gives each tensor the framework and the device in which the kernel will get it.
    for tensor in place_for_implementation(record.tensors, kernel, None).values():
        # Without ml_dtypes, such a dtype is replaced by a structured one that only holds the bits.
        holds_only_bits = numpy_dtype(tensor.dtype).names is not None
        if tensor.framework == "numpy" and holds_only_bits:
            raise Unsupported(f"a NumPy array of {tensor.dtype} needs ml_dtypes, which is not installed")


def _locate_kernel_file(name: str, script_folder: Path) -> str:
    """Return `name`, or the file of that name beside the script if the original is missing, as on another machine."""
    beside_script = script_folder / os.path.basename(name)
    return str(beside_script) if not os.path.exists(name) and beside_script.is_file() else name
