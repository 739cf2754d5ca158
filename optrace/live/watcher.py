"""The watcher, which gets each call of the program and decides how much work it needs.

Most calls need little: an op that no kernel covers is only counted, and under `--nan` alone a framework's own op costs
one look at its result. What is decided once for an op is its *route*. What is decided once for a signature, which is a
call's inputs without their values, is its *plan*. A call is *judged* if its values are compared with another
function's, and *searched* if its outputs are looked at for NaNs. A `CallCounter` is a list whose one item counts the
calls that got one verdict. A `LayerOp` is a model's module, and a `TapOp` is a use of `optrace.tap`.

A `CallInterceptor` is given each call before it runs, and a `LiveCall` holds one. A kernel is *swapped in* if it runs
in the op's place. A `ScreenedCall` gets only the one look at its result, and a `WatchedCall` gets the full work.
`op.framework` is set for a framework's own op. A signature's `record` is the content of its case, without values. A
*hook* is the adapter's code that sees a framework's ops.
"""

import os
import weakref
from collections.abc import Callable, Mapping
from types import FrameType
from typing import Any, cast

import msgspec
from msgspec.structs import replace

from optrace.live.judging.functions import UserFunctions
from optrace.live.judging.signature_plan import SignaturePlan, find_functions
from optrace.live.live_call import LiveCall
from optrace.live.nan.searched_call import written_arguments
from optrace.live.options import WatchOptions
from optrace.live.reporting.results import CallCounter, WatchResults
from optrace.live.reporting.unjudged import verdict_on_unjudged
from optrace.live.screened_call import ScreenedCall
from optrace.live.state import WatchState
from optrace.live.watched_call import NOT_SAMPLED, WatchedCall
from optrace.model.errors import Unsupported, UsageError
from optrace.model.op import Op
from optrace.model.protocols import DeviceWatching
from optrace.recording import notices
from optrace.recording.observers.interceptor import CallInterceptor, Interception
from optrace.recording.settings import Settings
from optrace.recording.signature.caches import SignatureCache
from optrace.recording.signature.signatures import Signature
from optrace.replay.binding.import_scope import scope_lock
from optrace.replay.binding.program_scope import ProgramScope
from optrace.replay.checking.verdict import Verdict
from optrace.runtime import adapters
from optrace.runtime.bounded_cache import BoundedCache
from optrace.runtime.layers import LayerOp, TapOp

_watchers: "weakref.WeakSet[Watcher]" = weakref.WeakSet()  # A forked child starts each of them afresh.


class _OpRoute(msgspec.Struct):
    """What is done with the calls of one op."""

    is_judged: bool  # whether a kernel or a reference may take part
    is_searched: bool  # whether its outputs are searched for NaNs
    is_noted: bool  # whether even a call that is not judged is kept on disk while it runs, as the user's own ops are
    counter: CallCounter  # of the calls that need no more than to be counted
    screener: DeviceWatching | None = None  # It is set if one look at its results through this adapter will usually do.


class Watcher(CallInterceptor):
    """Judges the calls of one `optrace watch` command in this process, or those of one `optrace.watch` block."""

    def __init__(self, options: WatchOptions, program_scope: ProgramScope) -> None:
        self._options = options
        self._program_scope = program_scope  # tells the program's imports from those of the user's kernels
        self._functions: UserFunctions | None = None
        self._import_error: UsageError | None = None
        self.start_afresh()
        _watchers.add(self)

    def start_afresh(self) -> None:
        """Begin with no verdicts and no files. A forked child does so, since it must leave its parent's alone."""
        self._state = WatchState(self._options, self._program_scope)
        self._routes: BoundedCache[Op, _OpRoute] = BoundedCache(4096)
        # For a signature whose calls cannot be judged, this has their counter in place of a plan.
        self._plans: SignatureCache[Signature, SignaturePlan | CallCounter] = SignatureCache(4096)

    @property
    def results(self) -> WatchResults:
        return self._state.results

    def load_modules(self) -> UserFunctions:
        """Import the user's modules, unless that has been done. Raises `UsageError` if it fails."""
        if self._functions is not None:
            return self._functions
        with scope_lock:  # Without it, a second thread would find a module that the first has imported only in part.
            return self._import_modules()

    def _import_modules(self) -> UserFunctions:
        if self._import_error is not None:
            raise self._import_error
        if self._functions is None:
            streams = self._state.random_streams.save({})
            try:
                self._functions = UserFunctions(self._options, self._program_scope)
            except UsageError as error:
                self._import_error = error
                raise
            finally:
                streams.restore("the import of the user's modules", is_random=False)
        return self._functions

    def begin(
        self,
        op: Op,
        function: Callable[..., Any],
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        params: Mapping[str, Any] | None,
        caller: FrameType | None,
        module: str,
        settings: Settings,
    ) -> Interception | None:
        """Get ready for a call. Return an object that must be told of its end, or None if it needs no more work."""
        state = self._state
        try:
            route = self._routes.get(op)
            if route is None:
                call = LiveCall(op, function, args, kwargs, params, caller, module, settings)
                route = self._routes.put(op, self._choose_route(call))
            finder = state.nan_finder
            is_searched = route.is_searched and finder is not None and not finder.is_done
            if not (route.is_judged or is_searched or route.is_noted):
                route.counter[0] += 1
                return None
            if route.screener is not None and finder is not None:
                return ScreenedCall(
                    op, function, args, kwargs, params, caller, module, settings,
                    state, finder, route.screener, route.counter,
                )  # fmt: skip
            call = LiveCall(op, function, args, kwargs, params, caller, module, settings)
            return self._begin_watched(call, route, is_searched)
        except Exception as error:  # noqa: BLE001 - the program must go on
            state.count_unjudged(op.name, error)
            return None

    def _begin_watched(self, call: LiveCall, route: _OpRoute, is_searched: bool) -> WatchedCall | None:
        """Begin a call that may be judged, swapped, searched or kept on disk. Return None if it is only counted."""
        needs_inputs = route.is_judged or route.is_noted or call.op.framework is None
        inputs = call.describe_inputs() if needs_inputs else None
        plan, is_judged = None, False
        if inputs is not None and route.is_judged:
            plan, is_judged = self._plan_call(call, inputs.signature, route)
        elif self._options.compares_values or not is_searched:  # Otherwise the search gives the verdict.
            route.counter[0] += 1
        if not (is_judged or is_searched or route.is_noted or (plan is not None and plan.swaps)):
            return None
        watched = WatchedCall(self._state, call, inputs, plan)
        watched.begin(is_judged, is_searched)
        return watched

    def _plan_call(self, call: LiveCall, signature: Signature, route: _OpRoute) -> tuple[SignaturePlan | None, bool]:
        """Return the plan of the call's signature, and whether to judge this call. Count it if it needs no more."""
        entry = self._plans.get(signature) or self._add_plan(call, signature)
        if not isinstance(entry, SignaturePlan):
            entry[0] += 1
            return None, False
        is_sampled = entry.is_next_call_sampled()
        if not (is_sampled or entry.swaps):
            route.counter[0] += 1
        return entry, is_sampled

    def _choose_route(self, call: LiveCall) -> _OpRoute:
        op, finder = call.op, self._state.nan_finder
        if finder is not None and adapters.is_collective(op.name):
            finder.has_seen_collective = True
        is_judged, verdict = self._can_judge(call) if self._options.compares_values else (False, _verdict_of_search(op))
        route = _OpRoute(
            is_judged,
            is_searched=finder is not None and not op.uninitialised,
            is_noted=not (isinstance(op, LayerOp | TapOp) or adapters.is_builtin(op.name)),
            counter=[0] if verdict is None else self.results.counter_for(verdict),
        )
        if route.is_searched and not (is_judged or route.is_noted) and op.framework and not written_arguments(op):
            adapter = adapters.load(op.framework)
            route.screener = cast("DeviceWatching", adapter) if hasattr(adapter, "is_finite") else None
        return route

    def _can_judge(self, call: LiveCall) -> tuple[bool, Verdict | None]:
        """Return whether some calls of this op can be judged, and the verdict on those that are only counted."""
        op = call.op.name
        if isinstance(call.op, TapOp):  # It only records a value.
            return False, None
        # Without its tensors, a call is covered by a kernel for any dtypes.
        record = replace(call.describe_inputs().signature.record, tensors={})
        try:
            find_functions(call, record, self.load_modules(), self._options)
        except UsageError as error:
            notices.warn_once(f"{error}; the program goes on, and nothing is judged")
            return False, Verdict("skipped", str(error), cause="undecided", op=op)
        except Unsupported as reason:
            return False, verdict_on_unjudged(op, reason)
        return True, Verdict("skipped", NOT_SAMPLED, op=op)

    def _add_plan(self, call: LiveCall, signature: Signature) -> SignaturePlan | CallCounter:
        """Store and return the plan of a new signature, or only a counter if its calls cannot be judged."""
        functions = self.load_modules()
        try:
            found = find_functions(call, signature.record, functions, self._options)
            return self._plans.put(signature, SignaturePlan(call, signature, found, functions, self._options))
        except Unsupported as reason:
            return self._plans.put(signature, self.results.counter_for(verdict_on_unjudged(call.op.name, reason)))

    def report_missed_calls(self, what: str) -> None:
        """Count work that ran where no hook could see it, such as the ops in compiled code."""
        self._state.count_unjudged("(unseen)", Unsupported(f"watch could not see {what}"))

    def finish(self) -> None:
        """End the watch. Its results are complete after this."""
        self._state.finish()


def _verdict_of_search(op: Op) -> Verdict:
    """Return the verdict on a call in which no NaN was found, or which comes after the call that was reported."""
    if op.uninitialised:
        return Verdict("skipped", "its result is uninitialised, or is filled in later by other ranks", op=op.name)
    return Verdict("pass", op=op.name)


def _start_afresh_in_child() -> None:
    for watcher in _watchers:
        watcher.start_afresh()


os.register_at_fork(after_in_child=_start_afresh_in_child)
