"""The ops under which the calls of one class of modules are recorded.

A `LayerOp` describes a module's `forward`, whose inner calls are recorded too. A `TapOp` describes a call that only
records a value. The outputs of a *random* op are not compared at replay.
"""

import inspect

from torch.nn import Module, RReLU
from torch.nn.modules.dropout import _DropoutNd

from optrace.adapter_api import BoundedCache, LayerOp, TapOp, op_of_function

from ...layers.module_tree import modules_below


class ModuleOps:
    """The ops of one class: for its `forward`, for its outputs' gradients, and for a result that hooks replaced."""

    def __init__(self, cls: type[Module]) -> None:
        # `cls.forward` would raise for a TorchScript module.
        method = op_of_function(inspect.getattr_static(cls, "forward"))
        self.forward = LayerOp(cls.__name__, method, random=False)
        self._random_forward = LayerOp(cls.__name__, method, random=True)
        self.gradient = TapOp(f"{cls.__name__}.backward", "gradient")
        self.replaced_result = TapOp(f"{cls.__name__}.hooks", "hooks")

    def for_call_of(self, module: Module) -> LayerOp:
        """Return the op for one call of `forward`. It is random if dropout is on in the module or below it.

        Other random draws are found only once the call has run.
        """
        return self._random_forward if _has_dropout_on(module) else self.forward


_ops_by_class: BoundedCache[type, ModuleOps] = BoundedCache(4096)  # a dict that is emptied when it is full


def ops_of(module: Module) -> ModuleOps:
    """Return the ops of the module's class."""
    cls = type(module)
    return _ops_by_class.get(cls) or _ops_by_class.put(cls, ModuleOps(cls))


def _has_dropout_on(root: Module) -> bool:
    """Return whether the module or one below it trains with dropout. None of their methods runs, so none can raise."""
    return any(vars(module).get("training") and _has_dropout(module) for _, module in modules_below(root))


def _has_dropout(module: Module) -> bool:
    """Return whether the module is a dropout layer, or has a rate such as `attention_dropout` that is above 0."""
    attributes = vars(module).copy()
    if isinstance(module, _DropoutNd):
        return attributes.get("p") != 0
    if isinstance(module, RReLU):
        return True
    return any("drop" in name and type(value) is float and value > 0 for name, value in attributes.items())
