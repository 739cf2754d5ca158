"""The quick way through `--nan` for a call of a framework's own op that only reads its inputs, as most calls are.

Such a call is looked at only after it has run. If its results are finite, or only pass on the -Inf of a *mask*, which a
program fills with -Inf on purpose, it is counted. Any other goes to the full search of the `NanFinder`.
"""

import math
from typing import Any

from optrace.live.live_call import LiveCall
from optrace.live.nan.finder import NanFinder
from optrace.live.reporting.results import CallCounter
from optrace.live.state import WatchState
from optrace.live.watched_call import WatchedCall
from optrace.model.protocols import DeviceWatching
from optrace.runtime.types import type_cache


class ScreenedCall(LiveCall):
    """A running call whose results will be screened for NaNs and infinities."""

    state: WatchState
    finder: NanFinder
    adapter: DeviceWatching  # of the op's framework
    counter: CallCounter  # of the op's calls that need no more than to be counted

    def end(self, result: Any, raised: BaseException | None, /) -> Any:
        """Count the verdict on the call, and return the result for the program."""
        if raised is None and not self.finder.needs_every_call and self._is_harmless(result):
            self.counter.calls += 1
            return result
        if self.state.options.compares_values:  # The search then counts no call, and no kernel covers this op.
            self.counter.calls += 1
        watched = WatchedCall(self.state, self, inputs=None, plan=None, is_judged=False, is_searched=True)
        return watched.end(result, raised)

    def _is_harmless(self, result: Any) -> bool:
        """Return whether a tensor, or each in a tuple, is finite or only passes a mask on. False decides nothing."""
        try:
            for value in result if type(result) is tuple else (result,):
                if value is None:
                    continue
                if not _is_tensor(value) or not (self.adapter.is_finite(value) or self._passes_mask_on(value)):
                    return False
        except Exception:  # noqa: BLE001 - the full search tries again, and deals with the failure
            return False
        return True

    def _passes_mask_on(self, tensor: Any) -> bool:
        """Return whether a result that is not finite has only -Inf, and an argument has an infinity too.

        That is harmless only while every infinity that the search has met was a mask, which a program makes on purpose.
        """
        if not (self.finder.knows_only_masks and self.adapter.largest_value(tensor) < math.inf):
            return False
        for value in self.args:
            is_infinite = not self.adapter.is_finite(value) if _is_tensor(value) else value == -math.inf
            if is_infinite:
                self.finder.non_finite_calls += 1
                return True
        return False


def _is_tensor(value: Any) -> bool:
    """Return whether the value is known to be a tensor. The first of its class to be met is not."""
    info = type_cache.get(type(value))
    return info is not None and info.key_and_address_of is not None
