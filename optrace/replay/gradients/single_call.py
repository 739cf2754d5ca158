"""Making the forward and the backward pass into one ordinary call, so that they can be timed and judged together.

A `GradientRequest` says which inputs get a gradient, and into which outputs an *incoming* gradient is sent. An
`Implementation` is a kernel or a reference. A case's `record` is the content of its file, and its `outcome` says what
the call returned.
"""

from copy import copy
from dataclasses import replace
from typing import Any

import numpy as np
from msgspec.structs import replace as replace_fields

from optrace.model.dtypes import numpy_dtype
from optrace.model.record import Tensor
from optrace.replay.binding.implementation import Implementation
from optrace.replay.gradients.incoming import with_incoming_gradients
from optrace.replay.gradients.passes import BothPasses
from optrace.replay.gradients.request import GradientRequest
from optrace.store.case import Case

_ALL_TENSORS = "optrace_tensors"  # the name of the keyword argument that has all of the case's tensors, by name


def single_call_case(case: Case, request: GradientRequest) -> Case:
    """Return the case on which the result of `single_call` is run.

    The incoming gradients are among its inputs. It has no outcome, since the recorded result does not apply.
    """
    case = with_incoming_gradients(case, request.outputs)
    record = case.record
    kwargs = record.kwargs | {_ALL_TENSORS: {"dict": {name: {"tensor": name} for name in record.tensors}}}
    return replace(case, record=replace_fields(record, kwargs=kwargs, outcome=None))


def single_call(
    implementation: Implementation, case: Case, request: GradientRequest, device: str | None
) -> Implementation:
    """Return an implementation of `single_call_case(case, request)`, whose function runs both passes.

    It returns a dict of the `outputs` into which a gradient was sent, and of the `gradients` of the inputs.
    """

    def run_both_passes(*args: Any, **kwargs: Any) -> dict[str, dict[str, Any]]:
        live = kwargs.pop(_ALL_TENSORS)
        function = implementation.function
        passes = BothPasses(case.record, request, implementation, function, device, live, list(args), kwargs)
        outputs = passes.forward()
        gradients = passes.backward()
        return {
            "outputs": {name: outputs.get(name) for name in request.sent_to},
            "gradients": {
                name: gradients[name] if name in gradients else _zeros_like(case.record.tensors[name])
                for name in request.inputs
            },
        }

    wrapped = copy(implementation)
    wrapped.parameters = implementation.parameters  # Arguments are fitted to the parameters of the real function.
    # The framework is guessed from the function, so that too must come from the real one.
    wrapped.likely_framework = implementation.likely_framework
    wrapped.function = run_both_passes
    return wrapped


def _zeros_like(tensor: Tensor) -> Any:
    """Return zeros to stand for a missing gradient. They are one broadcast element, and so cost no time or memory."""
    return np.broadcast_to(np.zeros((), numpy_dtype(tensor.dtype)), tensor.shape)
