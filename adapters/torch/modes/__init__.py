"""A base class for dispatch modes that `torch.compile` must not trace."""

from typing import Any

from torch._C._dynamo.eval_frame import _FrameAction, _FrameExecStrategy, set_code_exec_strategy
from torch.utils._python_dispatch import TorchDispatchMode

_SKIP_WITH_CALLEES = _FrameExecStrategy(_FrameAction.SKIP, _FrameAction.SKIP)


class UntracedMode(TorchDispatchMode):
    """A dispatch mode that Dynamo, the tracer of `torch.compile`, leaves alone.

    PyTorch would ensure that by a wrapper around `__torch_dispatch__`. That wrapper costs time on every op, and takes
    over a second to import Dynamo. Marking the method's code costs nothing.
    """

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)  # type: ignore[no-untyped-call]
        set_code_exec_strategy(cls.__torch_dispatch__.__code__, _SKIP_WITH_CALLEES)

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        """Return False, which turns PyTorch's wrapper off."""
        return False
