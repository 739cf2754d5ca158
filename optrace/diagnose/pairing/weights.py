"""Comparing the weights and other attributes of modules that both runs called under the same path.

A *module* is a layer of the model, and its *path* is its dotted name. A *pair* is a tensor `a` of the trusted run A and
a tensor `b` of run B, which stand for the same thing. An `Operand` is one recorded tensor or plain value. A run's
`weights` have the attributes of the module of each call.
"""

from optrace.diagnose.operands import Operand
from optrace.diagnose.pairing.pairs import PairSet, TensorPair
from optrace.diagnose.pairing.tensor_runs import TensorRun
from optrace.model.dtypes import DTYPES

# If fewer modules than this have changed weights, a fault in loading them is more likely than quantisation.
_FEWEST_QUANTISED_MODULES = 3


def list_changed_attributes(pairs: PairSet, pair: TensorPair) -> list[str]:
    """Return the attributes, such as `self.weight`, that differ between the modules of a pair's two tensors."""
    attributes_a = pairs.run_a.weights.get(pair.a.call, {})
    attributes_b = pairs.run_b.weights.get(pair.b.call, {})
    return [path for path, a in attributes_a.items() if path in attributes_b and _is_changed(a, attributes_b[path])]


def are_weights_quantised(pairs: PairSet) -> bool:
    """Return whether run B seems to use quantised weights.

    It does if only B has weight matrices of 8 bits or fewer, or if several modules have other weights in B than in A.
    """
    if _has_narrow_weights(pairs.run_b) and not _has_narrow_weights(pairs.run_a):
        return True
    # Only each module's first call counts, since in training any fault changes all the weights of the later calls.
    first_calls = [pair for pair in pairs.in_order_of_a() if pair.a.occurrence_of_name == 0]
    changed = {pair.a.module for pair in first_calls if "self.weight" in list_changed_attributes(pairs, pair)}
    return len(changed) >= _FEWEST_QUANTISED_MODULES


def _is_changed(a: Operand, b: Operand) -> bool:
    """Return whether two attributes have the same dtype, shape and strides, and yet have different stored values."""
    if not a.has_values or not b.has_values or a.stored_values_id == b.stored_values_id:
        return False
    if a.tensor is None or b.tensor is None:
        return a.number is not None and b.number is not None
    return (a.tensor.dtype, a.shape, a.tensor.strides) == (b.tensor.dtype, b.shape, b.tensor.strides)


def _has_narrow_weights(run: TensorRun) -> bool:
    return any(_is_narrow_matrix(weight) for weights in run.weights.values() for weight in weights.values())


def _is_narrow_matrix(weight: Operand) -> bool:
    """Return whether a weight has two or more dimensions, and elements that are numbers of one byte."""
    if weight.tensor is None or len(weight.shape) < 2:
        return False
    dtype = DTYPES[weight.tensor.dtype]
    return dtype.size == 1 and dtype.kind != "bool"
