"""Running a kernel under `torch.compile`, for the option `--compile`, which tests the compiled kernel."""

from typing import Any

import torch

from optrace import Unsupported
from optrace.model.protocols import Function


def compile(function: Function) -> Function:
    """Return a wrapper that compiles `function` into a single graph on its first call, and then runs that.

    The wrapper raises if compiling fails, and raises `Unsupported` if nothing was compiled.
    """
    # Without a reset, PyTorch would silently stop compiling once it has seen eight different shapes.
    torch.compiler.reset()
    graphs = []  # the graphs that have been compiled so far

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
