"""The ops under which the calls of one class of `nn.Module`s are recorded.

An *op* is a name with a description of the arguments, and optrace stores each recorded call under one. A `LayerOp`
stands for a module's `forward`, whose inner calls are recorded too. A `TapOp` stands for a call that computes nothing
and only records a value. The outputs of an op that is marked as `random` are not compared at replay.
"""

import inspect

from torch.nn import Module, RReLU
from torch.nn.modules.dropout import _DropoutNd

from optrace.adapter_api import BoundedCache, LayerOp, TapOp, op_of_function

from ...layers.module_tree import modules_below


class ModuleOps:
    """The ops of one class: for its `forward`, for its outputs' gradients, and for a result that hooks replaced."""

    def __init__(self, cls: type[Module]) -> None:
        # This describes the parameters of `forward`. A plain `cls.forward` would raise for a TorchScript module.
        method = op_of_function(inspect.getattr_static(cls, "forward"))
        self.forward = LayerOp(cls.__name__, method, random=False)
        self._random_forward = LayerOp(cls.__name__, method, random=True)
        self.gradient = TapOp(f"{cls.__name__}.backward", kind="gradient")
        self.replaced_result = TapOp(f"{cls.__name__}.hooks", kind="hooks")

    def forward_op_for(self, module: Module) -> LayerOp:
        """Return the op for one call of `forward`. It is the random op if the module or a submodule has dropout on.

        Other uses of random numbers cannot be foreseen, and are noticed only after the call has run.
        """
        return self._random_forward if _has_dropout_on(module) else self.forward


_ops_by_class: BoundedCache[type, ModuleOps] = BoundedCache(4096)  # a dict that is emptied when it is full


def recorded_ops_for(module: Module) -> ModuleOps:
    """Return the ops under which the calls of this module's class are recorded."""
    cls = type(module)
    return _ops_by_class.get(cls) or _ops_by_class.put(cls, ModuleOps(cls))


def _has_dropout_on(root: Module) -> bool:
    """Return whether the module or a submodule is in training mode and has dropout.

    This calls no method of the modules, so the program's code cannot raise here.
    """
    return any(vars(module).get("training") and _has_dropout(module) for _, module in modules_below(root))


def _has_dropout(module: Module) -> bool:
    """Return whether the module is a dropout or `RReLU` layer, or has a rate such as `attention_dropout` above 0."""
    attributes = vars(module).copy()
    if isinstance(module, _DropoutNd):
        return attributes.get("p") != 0
    if isinstance(module, RReLU):
        return True
    return any("drop" in name and type(value) is float and value > 0 for name, value in attributes.items())
