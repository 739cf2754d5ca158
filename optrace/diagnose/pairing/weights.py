"""Comparing the weights and other attributes of modules that both runs called under the same path.

A *pair* is a tensor of the trusted run A and one of run B. An *operand* is one recorded tensor or plain value.
"""

from optrace.diagnose.operands import Operand
from optrace.diagnose.pairing.pairs import PairSet, TensorPair
from optrace.model.dtypes import DTYPES

_FEWEST_QUANTISED_MODULES = 3  # Fewer modules with other weights look like a fault in loading them.


def list_changed_attributes(pairs: PairSet, pair: TensorPair) -> list[str]:
    """Return the paths, such as `self.weight`, that have other values in the two module calls of a pair."""
    attributes_a = pairs.run_a.weights.get(pair.a.call, {})
    attributes_b = pairs.run_b.weights.get(pair.b.call, {})
    return [path for path, a in attributes_a.items() if path in attributes_b and _is_changed(a, attributes_b[path])]


def are_weights_quantised(pairs: PairSet) -> bool:
    """Return whether B has weights in a dtype of 8 bits or fewer that A lacks, or many other weight matrices than A."""
    narrow_a, narrow_b = (
        any(_is_narrow_matrix(weight) for weights in run.weights.values() for weight in weights.values())
        for run in (pairs.run_a, pairs.run_b)
    )
    if narrow_b and not narrow_a:
        return True
    # Later calls are left out, since in training a fault changes all the weights.
    first_calls = [pair for pair in pairs.in_order_of_a() if pair.a.occurrence_of_name == 0]
    changed = {pair.a.module for pair in first_calls if "self.weight" in list_changed_attributes(pairs, pair)}
    return len(changed) >= _FEWEST_QUANTISED_MODULES


def _is_changed(a: Operand, b: Operand) -> bool:
    """Return whether two attributes are stored in the same way, and yet have other bytes."""
    if not a.has_values or not b.has_values or a.stored_values_id == b.stored_values_id:
        return False
    if a.tensor is None or b.tensor is None:
        return a.number is not None and b.number is not None
    return (a.tensor.dtype, a.shape, a.tensor.strides) == (b.tensor.dtype, b.shape, b.tensor.strides)


def _is_narrow_matrix(weight: Operand) -> bool:
    if weight.tensor is None or len(weight.shape) < 2:
        return False
    dtype = DTYPES[weight.tensor.dtype]
    return dtype.size == 1 and dtype.kind != "bool"
