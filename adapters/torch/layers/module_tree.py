"""Going through an `nn.Module` and all its submodules, without running any of their methods.

PyTorch's own `named_modules` and `parameters` hash each module. That raises for a dataclass, or a class with `__eq__`.
"""

from collections.abc import Iterator

import torch


def modules_below(root: torch.nn.Module) -> Iterator[tuple[str, torch.nn.Module]]:
    """Yield the root and each module below it once, with its path from the root, such as `layers.0.mlp`."""
    pending = [("", root)]
    seen_ids = set()
    while pending:
        path, module = pending.pop()
        if module is not None and id(module) not in seen_ids:
            seen_ids.add(id(module))
            yield path, module
            prefix = f"{path}." if path else ""
            children = list(vars(module).get("_modules", {}).items())  # A module that is being made may have none yet.
            pending += [(prefix + name, child) for name, child in reversed(children)]


def parameters_below(root: torch.nn.Module) -> Iterator[torch.Tensor]:
    """Yield the parameters of the root and of the modules below it. A shared parameter may come more than once."""
    for _, module in modules_below(root):
        parameters = list(vars(module).get("_parameters", {}).values())
        yield from (parameter for parameter in parameters if parameter is not None)
