"""The watcher, which gets each operator call of the running program and decides how much work the call needs.

A call is *judged* if its results are compared with another function's, and *searched* if its outputs are looked at for
NaNs. A kernel is *swapped in* if it runs in place of the op that the program called.

Most calls need little work. A call is only counted if no kernel covers it, or if `--sample`, which judges only some
calls, leaves it out. A *route* holds what has been decided once for all the calls of an op, or of a *signature*: one op
with one set of shapes, dtypes and other arguments.
"""

import math
import os
import weakref
from collections.abc import Callable, Mapping
from types import FrameType
from typing import Any, cast

import msgspec
from msgspec.structs import replace

from optrace.live.judging.functions import UserFunctions
from optrace.live.judging.signature_plan import SignaturePlan, find_kernel_and_reference
from optrace.live.live_call import DescribedInputs, LiveCall, describe_inputs
from optrace.live.nan.searched_call import written_arguments
from optrace.live.options import WatchOptions
from optrace.live.reporting.results import CallCounter, PrivateCounter, WatchResults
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

    may_be_judged: bool  # whether a kernel or a reference may take part
    is_searched: bool
    # whether each call is noted on disk while it runs, in case it crashes, even if it is not judged
    is_always_kept_on_disk: bool
    unjudged_counter: CallCounter
    # If this is set, a quick test of each result, with these functions of the framework, usually replaces the search.
    screening_adapter: DeviceWatching | None = None


class _SignatureRoute(msgspec.Struct):
    """What is done with the calls of one signature."""

    plan: SignaturePlan | None  # which functions judge the calls, and how. It is None if they cannot be judged.
    unjudged_counter: CallCounter
    is_kernel_swapped_in: bool = False
    calls_to_skip: float = 0  # before the next one that is judged
    latest_judged_number: int = 0  # The signature's calls are numbered from 1.

    def choose_next_sampled_call(self, sample: int) -> None:
        """Note that the current call is judged, and set how many calls to skip after it.

        With a sample of 3, the judged calls are 1, 2, 3, 7, 15, 31 and so on. The later numbers are not evenly spaced,
        so they do not all fall on the same layer of a model.
        """
        previous = self.latest_judged_number
        self.latest_judged_number = previous + 1 if previous < sample else 2 * previous + 1
        if self.latest_judged_number >= sample:
            self.calls_to_skip = self.latest_judged_number


class Watcher(CallInterceptor):
    """Judges the calls of one `optrace watch` command in this process, or those of one `optrace.watch` block."""

    def __init__(self, options: WatchOptions, program_scope: ProgramScope) -> None:
        self._options = options
        # the program's `sys.path` and packages, which are kept apart from those of the user's kernels
        self._program_scope = program_scope
        self._user_functions: UserFunctions | None = None
        self._import_error: UsageError | None = None
        self.start_afresh()
        _watchers.add(self)

    def start_afresh(self) -> None:
        """Begin with no verdicts and no files. A forked child calls this, so that it leaves its parent's alone."""
        self._state = WatchState(self._options, self._program_scope)
        self._op_routes: BoundedCache[Op, _OpRoute] = BoundedCache(4096)
        self._signature_routes: SignatureCache[Signature, _SignatureRoute] = SignatureCache(4096)

    @property
    def results(self) -> WatchResults:
        return self._state.results

    def load_modules(self) -> UserFunctions:
        """Import the modules with the user's kernels and references, once. Raises `UsageError` if that fails."""
        if self._user_functions is not None:
            return self._user_functions
        # Without the lock, a second thread could find a module that the first has imported only in part.
        with scope_lock:
            return self._import_modules()

    def _import_modules(self) -> UserFunctions:
        if self._import_error is not None:
            raise self._import_error
        if self._user_functions is None:
            # Importing a module may seed a random generator or draw from it. That is undone.
            streams = self._state.random_streams.save(devices_by_framework={})
            try:
                self._user_functions = UserFunctions(self._options, self._program_scope)
            except UsageError as error:
                self._import_error = error
                raise
            finally:
                streams.restore("the import of the user's modules", is_random=False)
        return self._user_functions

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
        """Get ready for a call. Return an object that must be told when the call ends, or None if none is needed.

        The arguments are the fields of a `LiveCall`. `params` has further named values that belong to the call, and
        `module` is the path of the model's layer that makes it. This function runs for every call, so it is not split
        up, and it makes a `LiveCall` only when it must.
        """
        state = self._state
        finder = state.nan_finder
        call_fields = (op, function, args, kwargs, params, caller, module, settings)
        try:
            route = self._op_routes.get(op) or self._add_op_route(LiveCall(*call_fields))
            is_searched = route.is_searched and finder is not None and not finder.is_done
            if route.screening_adapter is not None and finder is not None and is_searched:
                return ScreenedCall(*call_fields, state, finder, route.screening_adapter, route.unjudged_counter)
            needs_work_if_unjudged = is_searched or route.is_always_kept_on_disk
            if not route.may_be_judged:
                if needs_work_if_unjudged:
                    return self._begin_without_plan(LiveCall(*call_fields), route, is_searched)
                route.unjudged_counter.calls += 1
                return None

            inputs = describe_inputs(op, args, kwargs, params)
            signature_route = self._signature_routes.get(inputs.signature)
            if signature_route is None:
                signature_route = self._add_signature_route(LiveCall(*call_fields), inputs, route)
            is_judged = signature_route.calls_to_skip <= 0
            if not is_judged:
                signature_route.calls_to_skip -= 1
                if not signature_route.is_kernel_swapped_in:  # A swapped call is counted when it ends.
                    signature_route.unjudged_counter.calls += 1
                    if not needs_work_if_unjudged:
                        return None
            elif self._options.sample is not None:
                signature_route.choose_next_sampled_call(self._options.sample)
            return WatchedCall(state, LiveCall(*call_fields), inputs, signature_route.plan, is_judged, is_searched)
        except Exception as error:  # noqa: BLE001 - the program must go on
            state.count_unjudged(op.name, error)
            return None

    def _begin_without_plan(self, call: LiveCall, route: _OpRoute, is_searched: bool) -> WatchedCall:
        """Begin a call of an op that is never judged, but is searched or kept on disk."""
        # `op.framework` is set only for a framework's built-in op, whose inputs the search describes if it needs them.
        needs_inputs = route.is_always_kept_on_disk or call.op.framework is None
        inputs = call.describe_inputs() if needs_inputs else None
        if self._options.compares_values or not is_searched:  # Otherwise the search gives the verdict.
            route.unjudged_counter.calls += 1
        return WatchedCall(self._state, call, inputs, plan=None, is_judged=False, is_searched=is_searched)

    def _add_op_route(self, call: LiveCall) -> _OpRoute:
        op, finder = call.op, self._state.nan_finder
        if finder is not None and adapters.is_collective(op.name):
            finder.has_seen_collective = True  # A NaN may now come from another rank.
        if self._options.compares_values:
            may_be_judged, verdict = self._decide_whether_to_judge(call)
        else:
            may_be_judged, verdict = False, _verdict_if_no_nan_is_reported(op)
        # A tap is a use of `optrace.tap`, which only records a value.
        is_layer_or_tap = isinstance(op, LayerOp | TapOp)
        is_users_op = not (is_layer_or_tap or adapters.is_builtin(op.name))
        route = _OpRoute(
            may_be_judged,
            is_searched=finder is not None and not op.uninitialised,
            is_always_kept_on_disk=is_users_op,
            unjudged_counter=PrivateCounter() if verdict is None else self.results.counter_for(verdict),
        )
        is_only_searched = route.is_searched and not (may_be_judged or is_users_op)
        if is_only_searched and op.framework and not written_arguments(op):
            adapter = adapters.load(op.framework)
            route.screening_adapter = cast("DeviceWatching", adapter) if hasattr(adapter, "is_finite") else None
        return self._op_routes.put(op, route)

    def _decide_whether_to_judge(self, call: LiveCall) -> tuple[bool, Verdict | None]:
        """Return whether any calls of this op can be judged, and the verdict on those that are not judged.

        The verdict is None if those calls are not to be counted.
        """
        op = call.op.name
        if isinstance(call.op, TapOp):  # It only records a value.
            return False, None
        # A record describes a call. With its tensors left out, the search finds a kernel whatever dtypes that takes.
        record = replace(call.describe_inputs().signature.record, tensors={})
        try:
            find_kernel_and_reference(call, record, self.load_modules(), self._options)
        except UsageError as error:
            notices.warn_once(f"{error}; the program goes on, and nothing is judged")
            return False, Verdict("skipped", str(error), cause="undecided", op=op)
        except Unsupported as reason:
            return False, verdict_on_unjudged(op, reason)
        return True, Verdict("skipped", NOT_SAMPLED, op=op)

    def _add_signature_route(self, call: LiveCall, inputs: DescribedInputs, op_route: _OpRoute) -> _SignatureRoute:
        try:
            plan = SignaturePlan(call, inputs.signature, self.load_modules(), self._options)
            route = _SignatureRoute(plan, op_route.unjudged_counter, is_kernel_swapped_in=self._options.swap)
        except Unsupported as reason:
            counter = self.results.counter_for(verdict_on_unjudged(call.op.name, reason))
            route = _SignatureRoute(plan=None, unjudged_counter=counter, calls_to_skip=math.inf)
        return self._signature_routes.put(inputs.signature, route)

    def report_missed_calls(self, what: str) -> None:
        """Count work that ran where optrace could not see it, such as the ops in compiled code."""
        self._state.count_unjudged("(unseen)", Unsupported(f"watch could not see {what}"))

    def finish(self) -> None:
        """End the watch. Its results are complete after this."""
        self._state.finish()


def _verdict_if_no_nan_is_reported(op: Op) -> Verdict:
    """Return the verdict on each call of this op that the search for NaNs does not report."""
    if op.uninitialised:
        return Verdict("skipped", "its result is uninitialised, or is filled in later by other ranks", op=op.name)
    return Verdict("pass", op=op.name)


def _start_afresh_in_child() -> None:
    for watcher in _watchers:
        watcher.start_afresh()


os.register_at_fork(after_in_child=_start_afresh_in_child)
