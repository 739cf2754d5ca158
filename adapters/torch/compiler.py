"""Running an implementation under `torch.compile`, for the option `--compile`."""

from typing import Any

import torch

from optrace import Unsupported
from optrace.model.protocols import Function


def compile(function: Function) -> Function:
    """Return a function that compiles `function` into one whole graph on its first call, or else raises."""
    torch.compiler.reset()  # after eight shapes, PyTorch would silently run the function uncompiled
    graphs = []  # those compiled so far

    def backend(graph: Any, inputs: Any) -> Any:
        graphs.append(graph)
        return torch._dynamo.lookup_backend("inductor")(graph, inputs)

    compiled = torch.compile(
        lambda *args, **kwargs: function(*args, **kwargs), backend=backend, fullgraph=True, dynamic=False
    )

    def call_compiled(*args: Any, **kwargs: Any) -> Any:
        if graphs:
            return compiled(*args, **kwargs)
        with torch._dynamo.config.patch(suppress_errors=False):
            result = compiled(*args, **kwargs)
        if not graphs:
            raise Unsupported("torch.compile found nothing to compile, or is disabled")
        return result

    return call_compiled
