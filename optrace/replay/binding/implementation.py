"""A function that implements an op, and what can be learnt about it without calling it.

A `Record` is the content of a case. Its `source` is the recorded function, as `module:function`, and its `names` are
those of the positional arguments. Its `params` are named values, such as defaults, that are passed only to a function
that has a parameter of that name. An *adapter* is optrace's interface to one framework.
"""

import inspect
import os
import sys
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property, lru_cache
from types import FunctionType, ModuleType
from typing import Any

from optrace.model.errors import Unsupported, did_you_mean
from optrace.model.nodes import find_tagged
from optrace.model.protocols import Function
from optrace.model.record import Record
from optrace.replay.binding.implements import Claim
from optrace.replay.binding.import_scope import ImportScope
from optrace.runtime import adapters
from optrace.runtime.names import qualified_name


class MistypedName(Unsupported):
    """The error for a name that looks like a typing mistake. Going on would judge something the user did not mean."""


class Implementation:
    """A kernel or a reference.

    `modules_with_classes` are the user's modules in which the classes of arguments are looked for. `claim` holds the
    arguments of the function's `@optrace.implements`, if it has that decorator. `import_scope` holds the `sys.path` and
    the packages that the function's module must see. A built-in implementation is a framework's own op, such as ATen's.
    `note_on_pass` is a remark for the user, which is added to the verdict if it passes.
    """

    def __init__(
        self,
        function: Any,
        modules_with_classes: Sequence[ModuleType] = (),
        claim: Claim | None = None,
        import_scope: ImportScope | None = None,
        is_builtin: bool = False,
        note_on_pass: str = "",
    ) -> None:
        # A kernel such as Triton's is launched, not called. For such a kernel, this is the adapter that can launch it.
        kernel_adapter = adapters.kernel_adapter_for(function)
        self.function: Function = kernel_adapter.launcher(function) if kernel_adapter else function
        # The name has the form `module:function`.
        self.qualified_name = qualified_name(kernel_adapter.function_of(function) if kernel_adapter else function)
        self.takes_all_params = kernel_adapter is not None  # A launched kernel has options besides its parameters.
        self.modules_with_classes = modules_with_classes
        self.wanted_framework = claim.framework if claim else None  # the framework whose tensors it asks for
        self.criteria = claim.criteria if claim else {}  # the thresholds for its errors
        self._overwritable_names = claim.clobbers if claim else ()
        self.import_scope = import_scope
        self.is_builtin = is_builtin
        self.note_on_pass = note_on_pass

    @cached_property
    def parameters(self) -> Mapping[str, inspect.Parameter]:
        function = self.function
        return _remembered_parameters(function) if isinstance(function, FunctionType) else _parameters_of(function)

    @cached_property
    def likely_framework(self) -> str:
        """The framework for a case that names none: one that the function uses, or else one that its module imports."""
        function = inspect.unwrap(self.function)
        module_globals = getattr(function, "__globals__", {})
        names_in_code = function.__code__.co_names if hasattr(function, "__code__") else ()
        package = sys.modules.get(self.qualified_name.partition(":")[0].partition(".")[0])
        used = [package, *(module_globals.get(name) for name in names_in_code)]
        return _framework_among(used) or _framework_among(module_globals.values()) or "numpy"

    def enter_import_scope(self, with_working_folder: bool = False) -> None:
        """Make imports resolve as the function's module expects.

        With `with_working_folder`, also change to the working folder that the module set while it was imported.
        """
        if self.import_scope is None:
            return
        self.import_scope.enter()
        if with_working_folder and self.import_scope.working_folder:
            os.chdir(self.import_scope.working_folder)

    def accepts(self, args: list[Any], kwargs: dict[str, Any]) -> bool:
        """Return False if the function's signature shows that it cannot take these arguments."""
        try:
            inspect.signature(self.function).bind(*args, **kwargs)
        except ValueError:  # It has no signature.
            return True
        except TypeError:
            return False
        return True

    def is_recorded_function_of(self, record: Record) -> bool:
        """Return whether this is the function that was recorded in the case.

        The module's package is ignored, because a file that is imported by its path has no package in its name.

        All lambdas of one scope have the same name, and so do all closures from one factory. Such a function counts
        only if it is also decorated as the case's op, or if one of `modules_with_classes` has it under the op's name.
        """
        name = self.qualified_name
        if name != record.source and _without_package(name) != _without_package(record.source):
            return False
        if not self._may_share_its_name:
            return True
        decorated_op = getattr(self.function, "__optrace_op__", None)  # `@optrace.op` sets this attribute.
        if decorated_op is not None:
            return bool(decorated_op.name == record.op)
        return any(
            vars(module).get(record.op.rpartition(".")[2]) is self.function for module in self.modules_with_classes
        )

    @cached_property
    def _may_share_its_name(self) -> bool:
        """Whether other functions may have the same name: this is a lambda, or a closure that is not a method."""
        function = inspect.unwrap(self.function)
        if not isinstance(function, FunctionType):
            return False
        is_local = function.__qualname__.rpartition(".")[0].endswith("<locals>")
        return function.__name__ == "<lambda>" or (is_local and function.__closure__ is not None)

    def overwritable_inputs(self, record: Record) -> set[str]:
        """Return the names of the input tensors that the function may overwrite, to use them as workspace.

        They are declared by `@optrace.implements(clobbers=...)`, which may use the names in the case, or the names of
        the function's own parameters.
        """
        if not self._overwritable_names:
            return set()
        arguments = dict(record.named_arguments) | dict(zip(self.parameters, record.args, strict=False))
        overwritable = set()
        for name in self._overwritable_names:
            if name in arguments:
                overwritable.update(find_tagged(arguments[name], "tensor"))  # the names of all tensors in the argument
            elif name in record.tensors:
                overwritable.add(name)
            elif name not in self.parameters:  # An optional parameter may have got no argument in this call.
                raise MistypedName(f"clobbers names {name!r}, which is no argument{did_you_mean(name, arguments)}")
        return overwritable

    def wants_output_buffers(self, record: Record) -> bool:
        """Return whether the function wants buffers for its results, in a parameter called `outputs`.

        The answer is False if the case itself has an argument or a param called `outputs`.
        """
        return "outputs" in self.parameters and "outputs" not in (*record.names, *record.kwargs, *record.params)


def _parameters_of(function: Function) -> Mapping[str, inspect.Parameter]:
    try:
        return inspect.signature(function).parameters
    except (TypeError, ValueError):  # A function that is written in C may have no signature.
        return {}


# `optrace.check` is given the same function for case after case, and reading its signature is slow.
_remembered_parameters = lru_cache(maxsize=8)(_parameters_of)


def _without_package(name: str) -> str:
    module, _, function = name.partition(":")
    return f"{module.rpartition('.')[2]}:{function}"


def _framework_among(values: Iterable[Any]) -> str | None:
    """Return a framework whose module is among the values. NumPy comes last, since most code also uses it."""
    packages = {value.__name__.partition(".")[0] for value in values if isinstance(value, ModuleType)}
    frameworks = packages.intersection(adapters.supported_frameworks())
    return min(frameworks, key=lambda name: (name == "numpy", name), default=None)
