"""Finding the program's thread from one of the threads on which autograd runs a device's backward pass.

The program's thread has started the backward pass, and waits for it to end.
"""

import sys
import traceback
from contextvars import Context

import torch


def waiting_context() -> Context | None:
    """Return the context variables of the waiting thread, whose backward pass this thread is running.

    Return None outside a backward pass. Raises `LookupError` if PyTorch has not passed the variables on. That happens
    before PyTorch 2.12, or if the program calls autograd's engine directly, or if this backward pass was started inside
    another one, as with reentrant activation checkpointing.
    """
    if torch._C._current_graph_task_id() < 0:
        return None
    backward_code = torch.autograd.graph._engine_run_backward.__code__
    is_nested = any(frame.f_code is backward_code for frame, _ in traceback.walk_stack(sys._getframe()))
    if is_nested or not torch._C._is_key_in_tls("context"):
        raise LookupError("PyTorch does not say which thread started this backward pass")
    context: Context = torch._C._get_obj_in_tls("context")
    return context
