"""A function that implements an op, and what can be learnt about it without calling it."""

import inspect
import sys
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from types import ModuleType
from typing import Any

from optrace.model.protocols import Function
from optrace.model.record import Record
from optrace.runtime import adapters
from optrace.runtime.names import qualified_name


class Implementation:
    """A kernel or a reference.

    `modules` are the user's modules in which the classes of arguments are looked for. `framework` is the one in which
    the function asks for its tensors, if any. A built-in implementation is a framework's own op, such as ATen's.
    """

    def __init__(
        self, function: Any, modules: Sequence[ModuleType] = (), framework: str | None = None, is_builtin: bool = False
    ) -> None:
        kernels = adapters.kernels_of(function)  # for a kernel that is launched rather than called
        self.function: Function = kernels.launcher(function) if kernels else function
        self.source = qualified_name(kernels.function_of(function) if kernels else function)  # `module:function`
        self.modules = modules
        self.framework = framework
        self.is_builtin = is_builtin

    @cached_property
    def parameters(self) -> Mapping[str, inspect.Parameter]:
        try:
            return inspect.signature(self.function).parameters
        except (TypeError, ValueError):  # A function that is written in C may have no signature.
            return {}

    @cached_property
    def likely_framework(self) -> str:
        """The framework for a case that names none: one that the function uses, or else one that its module imports."""
        function = inspect.unwrap(self.function)
        module_globals = getattr(function, "__globals__", {})
        names_in_code = function.__code__.co_names if hasattr(function, "__code__") else ()
        package = sys.modules.get(self.source.partition(":")[0].partition(".")[0])
        used = [package, *(module_globals.get(name) for name in names_in_code)]
        return _framework_among(used) or _framework_among(module_globals.values()) or "numpy"

    def takes_outputs(self, record: Record) -> bool:
        """Return whether the function wants buffers for its results, in a parameter called `outputs`."""
        return "outputs" in self.parameters and "outputs" not in (*record.names, *record.kwargs, *record.params)


def _framework_among(values: Iterable[Any]) -> str | None:
    """Return a framework whose module is among the values. NumPy comes last, since most code also uses it."""
    packages = {value.__name__.partition(".")[0] for value in values if isinstance(value, ModuleType)}
    frameworks = packages.intersection(adapters.frameworks())
    return min(frameworks, key=lambda name: (name == "numpy", name), default=None)
