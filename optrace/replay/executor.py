"""Setting a case up to be run: finding its values, its kernel and its reference.

The result is a `Trial`, which runs one kernel on one case and gives the verdict. A case's `record` is its content. A
*suite* is a JSON file of cases that have no values, and a *golden* holds the stored inputs and expected outputs of one
such case. A *collective* case is run by several processes, its *ranks*. A *built-in* op is a framework's own op.

`Unsupported` means that a case was declined, and `CaseError` that it cannot be read.
"""

from dataclasses import replace
from typing import final

from optrace.formats.golden import with_golden
from optrace.model.errors import CaseError, Unsupported
from optrace.model.record import Record
from optrace.replay.binding.implementation import Implementation, MistypedName
from optrace.replay.binding.lookup import ImplementationFinder, NoImplementation, UserModules, find_builtin_on
from optrace.replay.calling.devices import DeviceFault, check_for_faults
from optrace.replay.checking.verdict import Verdict
from optrace.replay.monitor import NoMonitor, StageMonitor
from optrace.replay.options import ReplayOptions
from optrace.replay.reference import FunctionReference, ReferenceRefuses
from optrace.replay.trial import Trial
from optrace.runtime import adapters
from optrace.store.case import Case


@final
class Executor:
    """Runs cases in this process.

    Making an executor imports the modules that `options` names. If it names none, a case's kernel and reference are
    looked up in `kernel_finder` and `reference_finder`. `stage_monitor` is told each stage of the work, so that a crash
    can be traced to its cause.
    """

    def __init__(
        self,
        options: ReplayOptions,
        stage_monitor: StageMonitor | None = None,
        kernel_finder: ImplementationFinder | None = None,
        reference_finder: ImplementationFinder | None = None,
    ) -> None:
        self.options = options
        self.stage_monitor = stage_monitor or NoMonitor()
        self.kernel_finder = (
            UserModules(options.kernel_modules, self.stage_monitor) if options.kernel_modules else kernel_finder
        )
        self.reference_finder = (
            UserModules(options.reference_modules, self.stage_monitor)
            if options.reference_modules
            else reference_finder
        )

    def judge(self, case: Case) -> Verdict:
        """Run the case's kernel, and return the verdict on it."""
        try:
            trial = self.set_up_trial(case)
            verdict = trial.run_and_judge()
            # The note may say, for example, that a device lacks a built-in op, so other ops computed the result.
            if verdict.passed and trial.kernel.note_on_pass:
                verdict.notes.append(trial.kernel.note_on_pass)
        except (Unsupported, CaseError) as error:
            verdict = self.verdict_on_unjudged(case, error)
        except DeviceFault as fault:
            verdict = Verdict("crash", f"faulted its device ({fault})", cause="signal")
        return verdict.for_case(case)

    def verdict_on_unjudged(self, case: Case, error: Unsupported | CaseError) -> Verdict:
        """Return the verdict on a case that could not be judged, because of this error."""
        try:
            # A device that has faulted refuses the tensors of every later case. The empty list means all used devices.
            check_for_faults([], self.stage_monitor)
        except DeviceFault as fault:
            return Verdict("error", f"an earlier call faulted the device, so only a new process can use it ({fault})")
        if isinstance(error, MistypedName):  # The user's module names an op or an argument slightly wrongly.
            return Verdict("error", str(error))
        if isinstance(error, NoImplementation):
            return Verdict("error" if case.in_suite else "skipped", str(error), cause="not implemented")
        if isinstance(error.__cause__, MemoryError | OSError) and isinstance(error, Unsupported):
            return Verdict("skipped", str(error), cause="no memory", crash_or_exception=type(error.__cause__).__name__)
        if isinstance(error, ReferenceRefuses):
            # The reference gave no answer. If the user wrote it, and it raised an ordinary exception, it may be broken.
            return Verdict(
                "skipped",
                str(error),
                cause="reference" if error.may_be_broken else "",
                crash_or_exception=error.class_and_line,
            )
        if isinstance(error, Unsupported):
            return Verdict("skipped", str(error))
        if case.in_suite and self.options.golden_folder:
            return Verdict("error", str(error))  # The golden is missing, was altered or no longer fits.
        return Verdict("skipped", str(error), cause="unreadable")

    def set_up_trial(self, case: Case, with_reference: bool = True) -> Trial:
        """Return a trial of the case, ready to run. Raises `Unsupported` or `CaseError` if there can be none."""
        if case.record.world_size:
            raise Unsupported("a collective case needs its ranks: run it with optrace replay or pytest --optrace-cases")
        # Where several ranks share a machine, this chooses the device of this process's rank.
        options = self.options.with_own_device_for(case.record)
        if options.local_rank is not None and options.device:
            # Make that device the current one.
            adapters.collectives(adapters.collective_framework()).select(options.device)
        if options.golden_folder and case.in_suite:
            case = with_golden(case, options.golden_folder)
        # If the call touches only some rows of a tensor, and the case does not say which, they are guessed.
        case = _with_hints_from_framework(case).with_guessed_rows()
        kernel = self.find_kernel(case)
        if not with_reference:
            return Trial(case, kernel, reference=None, options=options, stage_monitor=self.stage_monitor)
        builtin = _builtin_reference(case.record)
        implementation = self._choose_reference(case, builtin)
        reference = (
            FunctionReference(implementation, case, options.device, self.stage_monitor) if implementation else None
        )
        # Without a reference, the recorded results are the expected ones. The built-in op then runs only in float64, to
        # show whether rounding explains a difference.
        float64_only_reference = (
            FunctionReference(builtin, case, options.device, self.stage_monitor) if builtin and not reference else None
        )
        return Trial(
            case, kernel, reference, options, self.stage_monitor, float64_only_reference=float64_only_reference
        )

    def find_kernel(self, case: Case) -> Implementation:
        """Return the function to judge: the user's, or a built-in op if the user gave no modules."""
        if self.kernel_finder:
            return self.kernel_finder.find(case)
        if builtin := find_builtin_on(self.options.device, case.record):
            return builtin
        for tensor in case.record.tensors.values():
            # This raises if the framework is not installed, which is a more useful error than the one below.
            adapters.load(tensor.framework)
        raise NoImplementation(f"{case.op} needs an implementation: pass --impl")

    def find_reference(self, case: Case) -> Implementation | None:
        """Return the user's reference for the op, a built-in op, or None.

        The built-in op is used if the user has no reference for the op, and either `--ref float64` asks for it or the
        case lacks the values to compare with.
        """
        return self._choose_reference(case, _builtin_reference(case.record))

    def _choose_reference(self, case: Case, builtin: Implementation | None) -> Implementation | None:
        record = case.record
        if builtin is None and self.reference_finder is None:
            return None
        # `wants_builtins_in_float64` says that the user passed `--ref float64`.
        is_builtin_wanted = builtin is not None and self.options.wants_builtins_in_float64
        if self.reference_finder:
            try:
                return self.reference_finder.find(case)
            except NoImplementation as error:
                # Such a case has no results of its own to compare with, so a missing reference is reported.
                if case.in_suite and not _has_all_values(record) and not is_builtin_wanted:
                    raise NoImplementation(f"in the reference, {error}") from None
        return None if record.outputs and _has_all_values(record) and not is_builtin_wanted else builtin


def _builtin_reference(record: Record) -> Implementation | None:
    """Return the framework's own op on the CPU, or None if there is none."""
    try:
        return find_builtin_on("cpu", record)
    except Unsupported:
        return None


def _has_all_values(record: Record) -> bool:
    """Return whether the recorded call returned, and the case has the exact values of its inputs and outputs."""
    has_output_values = all(tensor.has_values for tensor in record.outputs.values())
    return record.has_exact_inputs and record.status == "ok" and has_output_values


def _with_hints_from_framework(case: Case) -> Case:
    """Return the case with the framework's hints about a built-in op, such as which indices are valid for it."""
    builtins = adapters.builtins_of(case.op)
    if builtins is None:
        return case
    with case.errors_as_unreadable():
        return replace(case, record=builtins.prepare(case.record))
