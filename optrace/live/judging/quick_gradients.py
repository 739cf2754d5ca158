"""The quick check of whether a kernel on a device clearly gives the right results and gradients.

The kernel and the *trusted* function, which is the reference or else the program's own, each run on new copies of the
inputs, and the same seeded gradient is sent back through both. This never fails a kernel: all doubt goes to replay's
judge. A *live* tensor is a framework's own object.
"""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, TypeAlias, cast

import numpy as np

from optrace.live.judging.copy_buffer import CopyBuffer
from optrace.live.judging.layout import InputLayout
from optrace.live.judging.quick_check import have_same_form, passes_quick_check, tensors_pass_quick_check
from optrace.live.judging.runs import CallRuns, FunctionRun
from optrace.live.live_values import have_same_values
from optrace.model.dtypes import numpy_dtype
from optrace.model.protocols import Differentiable
from optrace.model.record import Tensor
from optrace.runtime import adapters
from optrace.runtime.flatten import ArgumentScanner

RunMaker: TypeAlias = Callable[[FunctionRun], None]  # runs one function on the copies in a run, and fills the run in
_Tensors: TypeAlias = Mapping[str, Any]  # live tensors by name

_SEED = 0


def gradients_pass_quick_check(runs: CallRuns, run_kernel: RunMaker, run_trusted: RunMaker) -> bool:
    """Return whether the kernel's results and gradients are clearly those of the trusted function.

    The program's run must have changed no input. An exception of either function passes through.
    """
    actual, expected = runs.copy_inputs(CopyBuffer()), runs.copy_inputs(CopyBuffer())
    outputs, send_back = _differentiate(runs.layout, actual, run_kernel)
    expected_outputs, send_back_trusted = _differentiate(runs.layout, expected, run_trusted)
    if (
        not outputs
        or outputs.keys() != expected_outputs.keys()
        or not have_same_form(actual.result, runs.programs_run.result)
    ):
        return False
    incoming, expected_incoming = _seeded_gradients(outputs), _seeded_gradients(outputs)
    gradients, expected_gradients = send_back(incoming), send_back_trusted(expected_incoming)
    for run in (actual, expected):  # A backward pass may write to an input too.
        runs.check_copies(run)
    return (
        passes_quick_check(runs, actual, expected, "no doubt")
        and all(have_same_values(incoming[name], expected_incoming[name]) for name in incoming)
        and gradients.keys() == expected_gradients.keys()
        and all(tensors_pass_quick_check(gradients[name], expected_gradients[name], "no doubt") for name in gradients)
    )


def _differentiate(
    layout: InputLayout, run: FunctionRun, make_run: RunMaker
) -> tuple[_Tensors, Callable[[_Tensors], _Tensors]]:
    """Make a run. Return its outputs, and a function that turns gradients for those into the inputs' gradients."""
    described = zip(layout.names, layout.descriptions, run.input_tensors, strict=True)
    inputs = {name: live for name, tensor, live in described if "requires_grad" in tensor.traits}
    adapter = adapters.load(adapters.describe(next(iter(inputs.values()))).framework)
    return cast("Differentiable", adapter).differentiate(partial(_run_for_outputs, run, make_run), inputs)


def _run_for_outputs(run: FunctionRun, make_run: RunMaker, _inputs: _Tensors) -> _Tensors:
    make_run(run)
    scanner = ArgumentScanner()  # collects the tensors in the result
    scanner.scan([run.result, run.stored_in_arguments])
    return {str(position): live for position, live in enumerate(scanner.tensors)}


def _seeded_gradients(outputs: _Tensors) -> _Tensors:
    """Return a tensor of normal values for each output, on its device. Every call returns the same values."""
    generator = np.random.default_rng(_SEED)
    gradients = {}
    for name, live in outputs.items():
        output = adapters.describe(live)
        values = generator.standard_normal(output.count, np.float32).astype(numpy_dtype(output.dtype))
        adapter = adapters.load(output.framework)
        storage = adapter.upload(values.view(np.uint8), output.device, False)
        gradients[name] = adapter.view(storage, Tensor(output.dtype, output.shape, device=output.device), 0)
    return gradients
