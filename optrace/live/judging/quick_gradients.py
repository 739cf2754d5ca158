"""The quick check of whether a kernel on a device clearly gives the right results and gradients.

The kernel is compared with a *trusted* function: the user's reference, or else the op that the program called. Each
runs on new copies of the inputs, and the same random gradients are sent back through both. This check never fails a
kernel. If it is in doubt, the caller uses a full, slower comparison. A *live* tensor is a framework's own object.
"""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, TypeAlias, cast

import numpy as np

from optrace.live.judging.copy_buffer import CopyBuffer
from optrace.live.judging.layout import InputLayout
from optrace.live.judging.quick_check import Closeness, have_same_form, passes_quick_check, tensors_pass_quick_check
from optrace.live.judging.runs import CallRuns, FunctionRun
from optrace.live.live_values import have_same_values
from optrace.model.dtypes import numpy_dtype
from optrace.model.protocols import Differentiable
from optrace.model.record import Tensor
from optrace.runtime import adapters
from optrace.runtime.flatten import ArgumentScanner

# A `FunctionRun` holds copies of the inputs. This runs one function on them, and puts the result into the run.
RunMaker: TypeAlias = Callable[[FunctionRun], None]
_Tensors: TypeAlias = Mapping[str, Any]  # live tensors by name

_SEED = 0
_CLOSENESS: Closeness = "no doubt"  # The values must be so close that the full comparison would have no remark.


def gradients_pass_quick_check(runs: CallRuns, run_kernel: RunMaker, run_trusted: RunMaker) -> bool:
    """Return whether the kernel's results and gradients are clearly those of the trusted function.

    `runs` has the call's inputs, and the program's own run on them, which must have changed no input. An exception of
    either function reaches the caller.
    """
    actual, expected = runs.copy_inputs(CopyBuffer()), runs.copy_inputs(CopyBuffer())
    outputs, run_backward = _differentiate(runs.layout, actual, run_kernel)
    expected_outputs, run_trusted_backward = _differentiate(runs.layout, expected, run_trusted)
    if (
        not outputs
        or outputs.keys() != expected_outputs.keys()
        or not have_same_form(actual.result, runs.programs_run.result)
    ):
        return False
    output_gradients, trusted_output_gradients = _seeded_gradients(outputs), _seeded_gradients(outputs)
    gradients, expected_gradients = run_backward(output_gradients), run_trusted_backward(trusted_output_gradients)
    for run in (actual, expected):  # A backward pass may write to an input too.
        runs.check_copies(run)  # notes in the run which of its copies were written
    return (
        passes_quick_check(runs, actual, expected, _CLOSENESS)
        # The kernel's backward pass must not have changed the gradients that it was given.
        and all(have_same_values(output_gradients[name], trusted_output_gradients[name]) for name in output_gradients)
        and gradients.keys() == expected_gradients.keys()
        and all(
            tensors_pass_quick_check(runs, gradients[name], expected_gradients[name], _CLOSENESS) for name in gradients
        )
    )


def _differentiate(
    layout: InputLayout, run: FunctionRun, make_run: RunMaker
) -> tuple[_Tensors, Callable[[_Tensors], _Tensors]]:
    """Run a function forward. Return its outputs, and a function from their gradients to the inputs' gradients.

    `layout` has the names and the descriptions of the inputs.
    """
    described = zip(layout.names, layout.descriptions, run.input_tensors, strict=True)
    inputs = {name: live for name, tensor, live in described if "requires_grad" in tensor.traits}
    first_input = next(iter(inputs.values()))
    adapter = adapters.load(adapters.describe(first_input).framework)  # the functions for that framework
    return cast("Differentiable", adapter).differentiate(partial(_run_for_outputs, run, make_run), inputs)


def _run_for_outputs(run: FunctionRun, make_run: RunMaker, _inputs: _Tensors) -> _Tensors:
    """Run the function, and return the tensors that it returned or stored in its arguments, by their position."""
    make_run(run)
    scanner = ArgumentScanner()  # collects the tensors in the result
    scanner.scan([run.result, run.stored_in_arguments])
    return {str(position): live for position, live in enumerate(scanner.tensors)}


def _seeded_gradients(outputs: _Tensors) -> _Tensors:
    """Return a tensor of normally distributed values for each output, on its device. The seed is always the same."""
    generator = np.random.default_rng(_SEED)
    gradients = {}
    for name, live in outputs.items():
        output = adapters.describe(live)
        values = generator.standard_normal(output.count, np.float32).astype(numpy_dtype(output.dtype))
        adapter = adapters.load(output.framework)
        storage = adapter.upload(values.view(np.uint8), output.device, shared=False)
        description = Tensor(output.dtype, output.shape, device=output.device)
        gradients[name] = adapter.view(storage, description, 0)  # It starts at byte 0 of the storage.
    return gradients
