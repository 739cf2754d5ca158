"""Running the user's kernel in place of the program's op, on the program's own arguments.

The kernel is then part of the program: autograd follows it, it draws from the random streams, and its exceptions reach
the program. The one exception is `Unsupported`, by which it declines a call, so that the op runs after all.

A *scope* is a `sys.path` with the packages that were imported through it. The program has one, and the kernel's module
has its own. A framework's own op runs *below autograd*, which has already noted the call.
"""

from collections.abc import Callable
from contextlib import nullcontext
from typing import Any, cast

from optrace.live.judging.signature_plan import SignaturePlan
from optrace.live.live_call import DescribedInputs, LiveCall
from optrace.live.live_values import adapter_for
from optrace.model.errors import Unsupported
from optrace.model.protocols import Concealing, Copyable
from optrace.replay.checking.overwrites import inputs_the_op_must_update
from optrace.runtime import adapters, stack


class SwappedFunction:
    """A function that the program calls in place of its op, once. The attributes then say how the kernel did."""

    def __init__(self, call: LiveCall, inputs: DescribedInputs, plan: SignaturePlan) -> None:
        self._call = call
        self._inputs = inputs
        self._plan = plan
        self.undo_writes: Callable[[], None] = lambda: None  # puts the inputs back, if copies of them were kept
        self.why_declined: str | None = None
        self.has_unused_backward = False  # whether the kernel has a backward pass that the framework will not run

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        frame = stack.top_frame.get()  # the entry of this call on the stack of running ops
        # The kernel may call the very op that it replaces, which must then run unwatched.
        frame.is_inside_optrace = True
        try:
            return self._call_kernel([*args, *kwargs.values()])
        except Unsupported as reason:
            self.why_declined = str(reason)
            self.undo_writes()
        finally:
            frame.is_inside_optrace = False
        return self._call.function(*args, **kwargs)

    def _call_kernel(self, arguments: list[Any]) -> Any:
        __tracebackhide__ = True
        plan, framework = self._plan, self._call.op.framework
        assert plan.kernel is not None
        implementation = plan.kernel.implementation
        args, kwargs = plan.kernel.bind_programs_arguments(self._call, self._with_workspaces_copied(arguments))
        adapter = None if framework is None else adapters.load(framework)
        is_in_own_scope = plan.may_functions_import  # where the kernel's own imports are found
        with plan.user_functions.program_scope.left_for_a_while() if is_in_own_scope else nullcontext():
            if is_in_own_scope:
                implementation.enter_import_scope()
            if not hasattr(adapter, "call_below_autograd"):
                return implementation.function(*args, **kwargs)
            concealing = cast("Concealing", adapter)
            result, has_backward = concealing.call_below_autograd(implementation.function, args, kwargs)
        self.has_unused_backward = has_backward and any(
            "requires_grad" in tensor.traits for tensor in self._inputs.signature.tensors.values()
        )
        return result

    def _with_workspaces_copied(self, arguments: list[Any]) -> list[Any]:
        """Return the arguments with a copy of each tensor that the kernel may overwrite, as its `clobbers=` says."""
        assert self._plan.kernel is not None
        record = self._inputs.signature.record
        clobbered = self._plan.kernel.implementation.overwritable_inputs(record)
        if not clobbered:
            return arguments
        names = clobbered - inputs_the_op_must_update(record)
        copies = {}
        for (name, tensor), live in zip(record.tensors.items(), self._inputs.tensors, strict=True):
            adapter = adapter_for(live)
            if name in names and tensor.rows is None and hasattr(adapter, "copy_of"):
                copies[id(live)] = cast("Copyable", adapter).copy_of(live)
        return [copies.get(id(argument), argument) for argument in arguments]
