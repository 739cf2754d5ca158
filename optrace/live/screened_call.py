"""A quick test of a call's results for NaNs and infinities, which saves most calls the full search of `--nan`.

It serves the built-in ops of a framework that only read their inputs. Such a call is looked at only after it has run.
It is harmless if its results are finite, or only pass on the -Inf of a *mask*: a tensor that the program has filled
with -Inf on purpose. A harmless call is only counted. Any other call gets the full search, in a `WatchedCall`.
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
    """A running call whose results will get the quick test for NaNs and infinities."""

    state: WatchState
    finder: NanFinder  # does the full search
    adapter: DeviceWatching  # has the functions that measure the tensors of the op's framework
    counter: CallCounter  # counts this op's calls that get no verdict of their own

    def end(self, result: Any, raised: BaseException | None, /) -> Any:
        """Count the call, or give it the full search. Return the result for the program."""
        # The finder needs finite calls too while it waits to see whether an earlier infinity disappears.
        if raised is None and not self.finder.needs_finite_calls and self._is_harmless(result):
            self.counter.calls += 1
            return result
        # If kernels are being judged as well, the full search counts no calls. No kernel covers this op, so count it
        # here.
        if self.state.options.compares_values:
            self.counter.calls += 1
        watched = WatchedCall(self.state, self, inputs=None, plan=None, is_judged=False, is_searched=True)
        return watched.end(result, raised)

    def _is_harmless(self, result: Any) -> bool:
        """Return whether a tensor, or each in a tuple, is finite or only passes a mask on. In doubt, return False."""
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
        """Return whether a result's only non-finite value is -Inf, and an argument is not finite either.

        Return False if the finder suspects an earlier call, since the -Inf may then come from that call and not from a
        mask.
        """
        if not (self.finder.has_no_suspects and self.adapter.largest_value(tensor) < math.inf):
            return False
        for value in self.args:
            is_infinite = not self.adapter.is_finite(value) if _is_tensor(value) else value == -math.inf
            if is_infinite:
                self.finder.non_finite_calls += 1
                return True
        return False


def _is_tensor(value: Any) -> bool:
    """Return whether the value's class is a tensor class that optrace has met before."""
    info = type_cache.get(type(value))
    return info is not None and info.key_and_address_of is not None  # Only a tensor class has this function.
