"""Helpers for the tests of `optrace.watch`."""

from types import ModuleType

import optrace


def kernels(op, function, **claim):
    """Return a module in which `function` implements the op."""
    module = ModuleType("watched_kernels")
    module.kernel = optrace.implements(op, **claim)(function)
    return module


def only_failure(results):
    (failure,) = results.failures
    return failure


class BytesToHost:
    """Counts, until the test ends, the bytes that PyTorch's tensors on a device give to the host."""

    def __init__(self, monkeypatch):
        import torch

        self.total = 0
        for name in ("cpu", "to", "tolist", "item"):
            monkeypatch.setattr(torch.Tensor, name, self._counting(getattr(torch.Tensor, name)))

    def _counting(self, method):
        def count(tensor, *args, **kwargs):
            result = method(tensor, *args, **kwargs)
            if not tensor.is_cpu and getattr(result, "is_cpu", True):
                self.total += tensor.nbytes
            return result

        return count
