"""Runs the correct and the faulty kernels on a case.

A kernel's outputs are a list of tensors: the op's results, and then the arguments that the op changes in place. A
correct kernel may sum in any order and may round intermediate values to the tensors' dtype, but keeps its sums in
float32 or better. A faulty kernel is the NumPy kernel with one flaw, and is named after the flaw.
"""

from functools import cached_property

import numpy as np
import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from benchmarks.real_values import arithmetic
from benchmarks.real_values.formulas.norms import VARIANCE_OVER_N_MINUS_1
from benchmarks.real_values.onnx_kernels import ONNX_KERNELS
from benchmarks.real_values.operators import FORMULAS, recorded_function, updated_arguments
from benchmarks.real_values.torch_kernels import DECOMPOSITIONS, EAGER_KERNELS

_TRUNCATION = "results are truncated"
_SCALE_ERROR = "result is 2% too large"
_SKIPPED_ROW = "last row is skipped"
# A criterion must find these flaws however small their effect is.
ALWAYS_COUNTED_FLAWS = {
    arithmetic.BFLOAT16_SUMS,
    arithmetic.FLOAT16_SUMS,
    VARIANCE_OVER_N_MINUS_1,
    _TRUNCATION,
    _SCALE_ERROR,
    _SKIPPED_ROW,
}


_ARITHMETICS = {
    "float64": arithmetic.Float64Arithmetic,
    "numpy": arithmetic.Arithmetic,
    "jax": arithmetic.JaxArithmetic,
    "unfused": arithmetic.UnfusedArithmetic,
    "loops": arithmetic.LoopArithmetic,
    "tiles": arithmetic.TileArithmetic,
}
_TORCH_KERNELS = {"decomposition": DECOMPOSITIONS, "eager": EAGER_KERNELS}


def _tensors(tree):
    return [leaf for leaf in tree_leaves(tree) if torch.is_tensor(leaf)]


def _widen(tree, float_type):
    """Return a copy of `tree` whose floating-point tensors have the dtype `float_type`, or their own if it is None."""

    def widen_tensor(tensor):
        return tensor.detach().to(float_type if tensor.is_floating_point() else tensor.dtype, copy=True)

    return tree_map_only(torch.Tensor, widen_tensor, tree)


def _as_tensors(arrays):
    return [torch.from_numpy(np.array(array, order="C")) for array in tree_leaves(arrays) if array is not None]


def _truncate(tensor, dtype):
    """Return `tensor` rounded towards zero to a 16-bit dtype."""
    rounded = tensor.to(dtype)
    next_towards_zero = (rounded.view(torch.int16) - 1).view(dtype)
    return torch.where(rounded.abs() > tensor.abs(), next_towards_zero, rounded)


def _spoil_first_output(calc, output):
    """Return `output` with the flaw of `calc`, if that is one of the flaws that any op can have."""
    if calc.has_flaw(_SCALE_ERROR):
        return 1.02 * output
    if calc.has_flaw("result is 0.5% too small"):
        return 0.995 * output
    if calc.dtype != torch.bfloat16 and calc.has_flaw("result passes through bfloat16"):
        return output.bfloat16()
    if calc.dtype != torch.float16 and calc.has_flaw("result passes through float16"):
        return output.half()
    if output.ndim > 0 and calc.has_flaw(_SKIPPED_ROW):
        output.view(-1, output.shape[-1])[-1] = 0
    return output


class CaseKernels:
    """The kernels of one case. `dtype` is that of the case's first result.

    `arguments` has other positional and keyword arguments, for a judge that runs a kernel on changed inputs.
    """

    def __init__(self, case, arguments=None):
        self.case = case
        self._arguments = arguments or case.arguments()
        self._recorded_results = _tensors(case.result())
        self.dtype = self._recorded_results[0].dtype

    @cached_property
    def recorded_outputs(self):
        """The outputs of the recorded op. A case does not give its changed arguments, so the op is run for those."""
        args, kwargs = self.case.arguments()
        updated = updated_arguments(self.case.op, args)
        if updated:
            recorded_function(self.case.op)(*args, **kwargs)
        return [tensor.detach() for tensor in (*self._recorded_results, *updated)]

    def truth(self):
        """Return the formula's outputs in float64."""
        return self._evaluate(arithmetic.Float64Arithmetic(self.dtype))

    def pytorch_truth(self):
        """Return the recorded op's outputs on float64 inputs."""
        arguments = tree_map_only(torch.dtype, lambda _: torch.float64, _widen(self._arguments, torch.float64))
        return self._call_on_tensors(recorded_function(self.case.op), arguments)

    def flaws(self):
        """Return the names of the faulty kernels that the case has."""
        return sorted(self._used_arithmetic.possible_flaws)

    def correct_outputs(self):
        """Return the outputs of each correct kernel that the case has, by the kernel's name."""
        op = self.case.op
        libraries = {"onnxruntime": ONNX_KERNELS, **_TORCH_KERNELS}
        names = [*self._arithmetic_names(), *(name for name, kernels in libraries.items() if op in kernels)]
        return {name: self.outputs_of(name) for name in names}

    def outputs_of(self, name):
        """Return the outputs of the correct kernel that has this name, or of the faulty kernel that has this flaw."""
        op = self.case.op
        if name in _ARITHMETICS:
            return self._run_formula(_ARITHMETICS[name](self.dtype))
        if name == "onnxruntime":
            args, kwargs = self._arrays(torch.float32)
            return self._round(_as_tensors(ONNX_KERNELS[op](*args, **kwargs)))
        if name in _TORCH_KERNELS:
            return self._round(self._call_on_tensors(_TORCH_KERNELS[name][op], _widen(self._arguments, None)))
        return self._run_formula(arithmetic.Arithmetic(self.dtype, name))

    @cached_property
    def _used_arithmetic(self):
        """An arithmetic that has run the formula, and so knows its possible flaws and its reductions."""
        calc = arithmetic.Arithmetic(self.dtype)
        self._run_formula(calc)
        return calc

    def _arithmetic_names(self):
        """Return the names of the arithmetics, without those that could only repeat NumPy's result."""
        names = ["float64", "numpy", "jax"]
        if self.dtype != torch.float32:
            names.append("unfused")
        if self._used_arithmetic.reductions:
            names.append("loops")
        if "matmul" in self._used_arithmetic.reductions:
            names.append("tiles")
        return names

    def _arrays(self, float_type):
        return tree_map_only(torch.Tensor, torch.Tensor.numpy, _widen(self._arguments, float_type))

    def _evaluate(self, calc):
        args, kwargs = self._arrays(calc.float_type)
        return _as_tensors(calc.evaluate(FORMULAS[self.case.op], args, kwargs))

    def _run_formula(self, calc):
        first, *others = self._evaluate(calc)
        outputs = [_spoil_first_output(calc, first), *others]
        # Tensor cores truncate float32 sums and are correct, so truncation is a flaw only in 16 bits.
        if self.dtype != torch.float32 and calc.has_flaw(_TRUNCATION):
            outputs = [
                _truncate(output, self.dtype) if recorded.dtype == self.dtype else output
                for output, recorded in zip(outputs, self.recorded_outputs, strict=True)
            ]
        return self._round(outputs)

    def _call_on_tensors(self, function, arguments):
        args, kwargs = arguments
        with torch.no_grad():
            results = _tensors(function(*args, **kwargs))
        return [tensor.detach() for tensor in (*results, *updated_arguments(self.case.op, args))]

    def _round(self, outputs):
        """Return `outputs` in the dtypes of the recorded ones."""
        pairs = zip(outputs, self.recorded_outputs, strict=True)
        return [output.to(recorded.dtype).contiguous() for output, recorded in pairs]
