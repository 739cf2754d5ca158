"""The threads on which autograd runs a device's backward pass, while the program's own thread waits."""

import sys
import traceback
from contextvars import Context

import torch


def waiting_context() -> Context | None:
    """Return the context variables of the thread that started the backward pass which this thread is running.

    Return None outside a backward pass. Raises `LookupError` if PyTorch does not pass the variables along: before
    version 2.12, if the program calls autograd's engine directly, or if this backward pass was started inside another
    one, as a reentrant checkpoint does.
    """
    if torch._C._current_graph_task_id() < 0:
        return None
    backward_code = torch.autograd.graph._engine_run_backward.__code__
    is_nested = any(frame.f_code is backward_code for frame, _ in traceback.walk_stack(sys._getframe()))
    if is_nested or not torch._C._is_key_in_tls("context"):
        raise LookupError("PyTorch does not say which thread started this backward pass")
    context: Context = torch._C._get_obj_in_tls("context")
    return context
