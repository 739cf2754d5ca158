"""Timing a kernel and its trusted reference on one case, in turns, until there are enough samples.

A *round* is several calls in a row, each with its own values. The kernel makes a round. Some of its calls are then
chosen at random and judged. Those that were right are the *samples*, of which the median is taken, and the reference
makes a round of the same calls. The kernel cannot know which calls will be judged.

An `InputVariation` says which inputs get other values than the recorded ones. *Weights* are a model's parameters, which
change only once in a round. The *referee* is the process that draws values and judges results. A `DrawnCall` is a case
with the values for one call, and a `Timing` has a median and a mean time.
"""

import random
from functools import partial
from time import perf_counter

from optrace.diagnose.bench.caches import CacheUse
from optrace.diagnose.bench.checking import CallChecker
from optrace.diagnose.bench.drawing import NO_VARIATION, DrawnCall, InputVariation, weights_among
from optrace.diagnose.bench.referee import Referee
from optrace.diagnose.bench.results import Timing, bytes_moved, kernel_seconds_for_speed_up
from optrace.diagnose.bench.tally import OTHER_FRAMEWORK_LIMIT, SAME_FRAMEWORK_LIMIT, RoundTally, hidden_seconds
from optrace.diagnose.bench.timer import CallFailed, RoundTimes
from optrace.model.errors import Unsupported

_WARM_UP_CALLS = 3
_FEWEST_SAMPLES = 5
# The first round gives fewer than `_FEWEST_SAMPLES`, so that a second one follows, in which the weights have changed.
_FEWEST_SAMPLES_OF_FIRST_ROUND = 3
_MOST_SAMPLES = 200

# Drawing and judging a call may take far longer than the call itself. To get enough samples for a steady median, the
# measurement may take a few times longer than the user asked for.
_SAMPLES_FOR_STEADY_MEDIAN = 25
_MOST_TIMES_LONGER = 4

# A round's inputs and results are kept in files until they are judged.
_MOST_CALLS_IN_ROUND = 16
_MOST_BYTES_IN_ROUND = 64 << 20
_MOST_SECONDS_IN_ROUND = 0.05
_FEWEST_CALLS_WITH_WEIGHTS = 3  # A kernel that packs its weights does so in the first call of each round.

# If the kernel's mean time is well above its median, more rounds show whether that was chance.
_EXTRA_SECONDS_IF_UNEVEN = 2
_FEWEST_ROUNDS_IF_UNEVEN = 4


class Measurement:
    """The timing of one case, with one choice of the inputs that vary. `checker` holds the case and the processes.

    The checker also judges calls: `raise_if_reference_refuses` raises if the reference refuses a call's values.
    `judge_call_of_round` raises `KernelAtFault` if the kernel is surely wrong. It returns False for a rare wrong call
    on newly drawn values, which may not suit the op, and such a call gives no sample. Without `judges_calls`, the
    kernel is only timed.
    """

    def __init__(self, checker: CallChecker, judges_calls: bool, times_reference: bool) -> None:
        self._checker = checker
        self._processes = checker.processes
        self._judges_calls = judges_calls and (checker.has_reference or checker.variation == NO_VARIATION)
        # Without a reference, a call with drawn values cannot be judged. One call on the recorded values is judged
        # instead, unless the backward pass is timed too, since the recorded results have no gradients.
        self._judges_recorded_call = judges_calls and not self._judges_calls and not checker.timed_work.gradient_request
        self._has_weights = bool(weights_among(checker.timed_work.timed_case(), checker.variation))
        record = checker.timed_work.recorded_case.record
        devices = {checker.processes.options.device or tensor.device for _, tensor in record.all_tensors}
        # This decides whether each call is also repeated on the same values, to learn its time with warm caches.
        self._cache_use = CacheUse(bytes_moved(record), is_on_host=devices <= {"cpu"})
        # A tally collects the times of one function's rounds, and its samples.
        self._kernel_tally = RoundTally(self._cache_use, skips_first_calls=self._has_weights)
        self._reference_tally = (
            RoundTally(self._cache_use, skips_first_calls=self._has_weights) if times_reference else None
        )
        self._repeats_kernel = self._repeats_reference = False

    def run(self, seconds: float) -> tuple[Timing, Timing | None]:
        """Return the times of the kernel and of the reference, each of which gets about `seconds`.

        Raises `CallFailed` if the kernel raises or crashes, `KernelAtFault` if it is wrong, and `Unsupported` if the
        values do not suit the op.
        """
        call_count = self._calls_in_a_round(self._warm_up())
        self._allow_seconds(2 * seconds if self._reference_tally else seconds, _MOST_TIMES_LONGER)
        while self._needs_samples(_FEWEST_SAMPLES):
            self._run_round(call_count)
        self._allow_seconds(_EXTRA_SECONDS_IF_UNEVEN, most_times_longer=1)
        while self._needs_round_to_confirm():
            self._run_round(call_count)
        if self._judges_recorded_call:
            self._check_recorded_call()
        return self._timings(skips_slowest_call=True)

    def _warm_up(self) -> float:
        """Let compiling and autotuning happen, and return the time of the kernel's quickest call."""
        (call,) = self._draw_round(self._checker.variation, 1)
        self._checker.raise_if_reference_refuses(call)
        warm_up = self._processes.kernel_timer.run_round([call] * _WARM_UP_CALLS, keeps_results=False)
        if self._reference_tally:
            reference_seconds = min(self._run_reference([call] * _WARM_UP_CALLS).call_seconds)
            self._repeats_reference = self._cache_use.is_worth_repeating(reference_seconds)
        self._repeats_kernel = self._cache_use.is_worth_repeating(min(warm_up.call_seconds))
        return min(warm_up.call_seconds)

    def _calls_in_a_round(self, call_seconds: float) -> int:
        call_bytes = max(1, self._cache_use.bytes_moved)
        affordable = min(_MOST_BYTES_IN_ROUND // call_bytes, int(_MOST_SECONDS_IN_ROUND / call_seconds))
        fewest = _FEWEST_CALLS_WITH_WEIGHTS if self._has_weights else 1
        return max(fewest, min(affordable, _MOST_CALLS_IN_ROUND))

    def _allow_seconds(self, seconds: float, most_times_longer: int) -> None:
        """Set the deadline for taking samples, and a later deadline that applies while there are only a few samples."""
        self._deadline = perf_counter() + seconds
        self._extended_deadline = perf_counter() + most_times_longer * seconds

    def _needs_samples(self, fewest: int) -> bool:
        """Return whether to take another sample. Once both deadlines have passed, only `fewest` are needed."""
        count = len(self._kernel_tally.samples)
        if perf_counter() < self._deadline:
            return count < _MOST_SAMPLES
        return count < (_SAMPLES_FOR_STEADY_MEDIAN if perf_counter() < self._extended_deadline else fewest)

    def _needs_round_to_confirm(self) -> bool:
        """Return whether the kernel's mean time is far above its median, and it is too early to rule out chance."""
        kernel, reference = self._timings(skips_slowest_call=False)
        # `kernel_seconds_for_speed_up` gives the median, unless the mean is much larger.
        if (
            reference is None
            or not self._judges_calls
            or kernel_seconds_for_speed_up(kernel, reference) == kernel.median
        ):
            return False
        return len(self._kernel_tally.rounds) < _FEWEST_ROUNDS_IF_UNEVEN or self._needs_samples(0)

    def _run_round(self, call_count: int) -> None:
        calls = self._draw_round(self._checker.variation, call_count)
        times = self._processes.kernel_timer.run_round(calls, self._judges_calls, self._repeats_kernel)
        positions = self._take_samples(calls, times)
        self._kernel_tally.rounds.append(times)
        if self._reference_tally and positions:
            warming_calls = calls[:1] if len(calls) > 1 else []
            reference_times = self._run_reference(warming_calls + [calls[position] for position in positions])
            self._reference_tally.rounds.append(reference_times)
            for position in range(len(warming_calls), len(reference_times.call_seconds)):
                self._reference_tally.add_sample(reference_times, position)

    def _take_samples(self, calls: list[DrawnCall], times: RoundTimes) -> list[int]:
        """Add calls of the round to the kernel's samples while there is time, and return their positions."""
        # The first call finds cold caches and sleeping threads. It is a sample only if the round has no other call.
        positions = list(range(1, len(calls))) or [0]
        random.SystemRandom().shuffle(positions)
        fewest = _FEWEST_SAMPLES if self._kernel_tally.rounds else _FEWEST_SAMPLES_OF_FIRST_ROUND
        unjudged = set(range(len(calls)))
        taken = []
        for position in positions:
            if not self._needs_samples(fewest):
                break
            unjudged.remove(position)
            if not self._judges_calls or self._checker.judge_call_of_round(calls[position], position):
                self._kernel_tally.add_sample(times, position)
                taken.append(position)
        # If any call skipped its work, it is probably the quickest one, so that one is always judged.
        quickest = times.call_seconds.index(min(times.call_seconds))
        if self._judges_calls and quickest in unjudged:
            self._checker.judge_call_of_round(calls[quickest], quickest)
        return taken

    def _check_recorded_call(self) -> None:
        """Judge one more call, on the recorded values. Without a reference, only this can show a stale result."""
        (call,) = self._draw_round(NO_VARIATION, 1)
        self._processes.kernel_timer.run_round([call], keeps_results=True)
        self._checker.judge_call_of_round(call, 0)

    def _draw_round(self, variation: InputVariation, call_count: int) -> list[DrawnCall]:
        question = partial(Referee.draw_round, variation=variation, call_count=call_count)
        return self._processes.referee.run_in_child(self._checker.timed_work.recorded_case, question)

    def _run_reference(self, calls: list[DrawnCall]) -> RoundTimes:
        try:
            # The reference's results are saved although nobody reads them, so that its caches are as cold as the
            # kernel's.
            return self._processes.reference_timer.run_round(calls, self._judges_calls, self._repeats_reference)
        except CallFailed as failure:
            raise Unsupported(f"the reference refuses the input: {failure}") from failure

    def _timings(self, skips_slowest_call: bool) -> tuple[Timing, Timing | None]:
        """Return the timings of the kernel and of the reference. `skips_slowest_call` applies to the kernel's mean."""
        if self._reference_tally is None:
            return self._kernel_tally.timing(), None
        # If the kernel's process spends far more time between calls than the reference's, the extra counts as work.
        limit = OTHER_FRAMEWORK_LIMIT if self._checker.has_other_framework else SAME_FRAMEWORK_LIMIT
        hidden = hidden_seconds(self._kernel_tally, self._reference_tally, limit)
        return self._kernel_tally.timing(hidden, skips_slowest_call), self._reference_tally.timing()
