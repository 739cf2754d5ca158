"""Calling a kernel several times, to show whether it carries anything over from one call to the next.

A `Trial` holds one case with its kernel and its reference. Each `judge_...` function returns the verdict on the call in
`trial`. `other` is the trial of another valid call of the same op, which is made but not judged. A `PreparedCall` has a
case's arguments, built for a call, and an `ObservedCall` is all that the call returned or changed.
"""

from typing import Any

from optrace.diagnose.stress.jobs.asking import have_same_bits
from optrace.diagnose.stress.jobs.judging import Stopwatch
from optrace.model.protocols import Function
from optrace.replay.calling.prepared_call import PreparedCall, await_if_async
from optrace.replay.checking.observation import ObservedCall
from optrace.replay.checking.verdict import Verdict
from optrace.replay.monitor import ProcessStage
from optrace.replay.trial import Trial, compile_function

_SECONDS_FOR_MANY_CALLS = 0.6


class KernelCaller:
    """Calls the kernel of a trial, on the arguments of that trial or of another."""

    def __init__(self, trial: Trial) -> None:
        self._trial = trial
        self._function: Function | None = None

    def build_arguments(self, trial: Trial) -> PreparedCall:
        return PreparedCall(trial.case, trial.kernel, trial.options.device, trial.stage_monitor)

    def observe(self, prepared_call: PreparedCall, results: list[Any] | None = None) -> ObservedCall:
        """Call the kernel, and return all that it returned or changed. Its raw result is appended to `results`."""
        options, stage_monitor = self._trial.options, self._trial.stage_monitor
        if self._function is None:
            function = self._trial.kernel.function
            self._function = compile_function(function, prepared_call.frameworks) if options.compile else function
        kernel = self._function

        def call(*args: Any, **kwargs: Any) -> Any:
            result = await_if_async(kernel(*args, **kwargs))
            if results is not None:
                results.append(result)
            return result

        # The monitor is told each stage, so that a crash or a hang can be traced to its cause.
        stage_monitor.begin_stage(ProcessStage.COMPILING if options.compile else ProcessStage.RUNNING_KERNEL)
        observation = prepared_call.call_and_observe(call, copy=True)
        stage_monitor.begin_stage(ProcessStage.OPTRACE_WORK)
        return observation


def judge_many_calls(trial: Trial, other: Trial | None, *, count: int) -> Verdict:
    """Make the same call up to `count` times. Judge the first result, and each later one that differs from it."""
    caller = KernelCaller(trial)
    first = caller.observe(caller.build_arguments(trial))
    verdict = trial.judge_observed_call(first)
    stopwatch = Stopwatch()
    for number in range(2, count + 1):
        if verdict.fails_the_command() or stopwatch.seconds > _SECONDS_FOR_MANY_CALLS:
            break
        observation = caller.observe(caller.build_arguments(trial))
        if not _are_identical(observation, first):
            verdict = trial.judge_observed_call(observation)
            verdict.reason += f", in call {number} of {count}"
    return verdict


def judge_in_same_buffers(trial: Trial, other: Trial | None) -> Verdict:
    """Make the other call, write this call's values into the same tensors, and judge a second call on them."""
    assert other
    caller = KernelCaller(trial)
    prepared_call = caller.build_arguments(other)
    caller.observe(prepared_call)
    # The tensors of some frameworks, such as JAX, cannot be overwritten.
    if not prepared_call.try_to_overwrite_values(trial.case):
        prepared_call = caller.build_arguments(trial)
    return trial.judge_observed_call(caller.observe(prepared_call))


def judge_after_later_calls(trial: Trial, other: Trial | None, *, count: int) -> Verdict:
    """Make this call, then the other one `count` times, and only then judge what the first call returned."""
    assert other
    caller = KernelCaller(trial)
    prepared_call = caller.build_arguments(trial)
    results: list[Any] = []
    caller.observe(prepared_call, results)
    for _ in range(count):
        caller.observe(caller.build_arguments(other))
    # `recorded_context` applies the framework's recorded settings, such as autocast.
    with prepared_call.recorded_context():
        observation = prepared_call.observe_finished_call(results[0], copy=True)
    return trial.judge_observed_call(observation)


def judge_around_other_call(trial: Trial, other: Trial | None) -> Verdict:
    """Make the other call and this one in turn, twice, and judge this one both times."""
    assert other
    caller = KernelCaller(trial)
    for _ in range(2):
        caller.observe(caller.build_arguments(other))
        verdict = trial.judge_observed_call(caller.observe(caller.build_arguments(trial)))
        if verdict.fails_the_command():
            break
    return verdict


def _are_identical(first: ObservedCall, second: ObservedCall) -> bool:
    outputs = [
        first.returned_values | first.changed_inputs | first.stored_in_arguments,
        second.returned_values | second.changed_inputs | second.stored_in_arguments,
    ]
    if first.out_of_bounds_write or outputs[0].keys() != outputs[1].keys():
        return False
    pairs = [(output, outputs[1][name]) for name, output in outputs[0].items()]
    # An output that has no array is compared by its text.
    return all(
        one.printed_form == two.printed_form
        if one.array is None or two.array is None
        else have_same_bits(one.array, two.array)
        for one, two in pairs
    )
