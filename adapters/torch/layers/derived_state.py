"""The *derived state* of an `nn.Module`: attributes that a library computes from the module's other attributes.

optrace leaves that state out when it records a module, and computes it again when it rebuilds the module.

There are two kinds. An RNN keeps weak references to its weights. And the library `transformers` collects hidden states
with forward hooks, which it adds on first use. It looks up where they go in a table that a model's `__init__` fills,
but a rebuilt module's `__init__` is never run.
"""

import sys
import weakref
from typing import Any

import torch

_OUTPUT_CAPTURING = "transformers.utils.output_capturing"  # the Python module with the hooks and the table
_DERIVED_ATTRIBUTES = ("_flat_weight_refs", "_output_capturing_hooks_installed")


def remove_derived_state(attributes: dict[str, Any]) -> None:
    """Remove the derived state from a copy of a module's attributes."""
    for name in _DERIVED_ATTRIBUTES:
        attributes.pop(name, None)
    hooks = attributes.get("_forward_hooks")
    if hooks and all(getattr(hook, "__module__", None) == _OUTPUT_CAPTURING for hook in hooks.values()):
        del attributes["_forward_hooks"]


def restore_derived_state(module: Any) -> None:
    """Give a rebuilt module the state that its class expects."""
    if isinstance(module, torch.nn.RNNBase):
        weights = vars(module).get("_flat_weights", ())
        module._flat_weight_refs = [None if weight is None else weakref.ref(weight) for weight in weights]
    table = getattr(sys.modules.get(_OUTPUT_CAPTURING), "_CAN_RECORD_REGISTRY", None)
    recordable_outputs = getattr(type(module), "_can_record_outputs", None)
    if table is not None and recordable_outputs:
        dict.setdefault(table, str(type(module)), recordable_outputs)
