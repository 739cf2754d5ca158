"""Running the user's kernel in place of the program's op, on the program's own arguments.

The kernel is then part of the program: autograd follows it, it draws from the program's random generators, and its
exceptions reach the program. Only `Unsupported` does not. With that the kernel declines a call, and the op runs after
all.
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
    """A function that the program calls once, in place of its op. The attributes then say how the kernel did."""

    def __init__(self, call: LiveCall, inputs: DescribedInputs, plan: SignaturePlan) -> None:
        """`plan` has the kernel that was found for the calls of this op with these shapes and dtypes."""
        self._call = call
        self._inputs = inputs
        self._plan = plan
        # This restores the inputs after the kernel has declined. The owner sets it if copies of the inputs were kept.
        self.undo_writes: Callable[[], None] = lambda: None
        self.why_declined: str | None = None
        self.has_unused_backward = False  # whether the kernel has a backward pass that the framework will not run

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True  # pytest leaves this frame out of tracebacks.
        frame = stack.top_frame.get()  # the entry of this call on the stack of running ops
        # The kernel may call the very op that it replaces, and optrace must ignore that inner call.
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
        args, kwargs = plan.kernel.bind_programs_arguments(self._call, self._with_overwritable_inputs_copied(arguments))
        # Only a framework's built-in op has a `framework`. The adapter is optrace's module for that framework.
        adapter = None if framework is None else adapters.load(framework)
        # A scope is a `sys.path` with the packages that were imported through it. The kernel's module has its own, in
        # which its imports are found. The program's scope is put back at the end of the block.
        needs_own_scope = plan.needs_import_scope
        with plan.user_functions.program_scope.restored_afterwards() if needs_own_scope else nullcontext():
            if needs_own_scope:
                implementation.enter_import_scope()
            if not hasattr(adapter, "call_below_autograd"):
                return implementation.function(*args, **kwargs)
            # Autograd has already noted the call of the built-in op, and will use that op's backward pass.
            autograd_adapter = cast("Concealing", adapter)
            result, has_backward = autograd_adapter.call_below_autograd(implementation.function, args, kwargs)
        self.has_unused_backward = has_backward and any(
            "requires_grad" in tensor.traits for tensor in self._inputs.signature.tensors.values()
        )
        return result

    def _with_overwritable_inputs_copied(self, arguments: list[Any]) -> list[Any]:
        """Return the arguments with a copy in place of each tensor that the kernel may use as workspace.

        A kernel declares those with `@optrace.implements(clobbers=...)`. An input that the op itself updates is not
        copied.
        """
        assert self._plan.kernel is not None
        record = self._inputs.signature.record  # describes the call's arguments
        clobbered = self._plan.kernel.implementation.overwritable_inputs(record)
        if not clobbered:
            return arguments
        names_to_copy = clobbered - inputs_the_op_must_update(record)
        copies = {}
        for (name, tensor), live in zip(record.tensors.items(), self._inputs.tensors, strict=True):
            adapter = adapter_for(live)
            # If `rows` is set, the tensor is a large one of which the call touches only some rows. It is never copied.
            if name in names_to_copy and tensor.rows is None and hasattr(adapter, "copy_of"):
                copies[id(live)] = cast("Copyable", adapter).copy_of(live)
        return [copies.get(id(argument), argument) for argument in arguments]
