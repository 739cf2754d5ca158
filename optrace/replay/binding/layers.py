"""Finding the class that replays the call of a layer, such as an `nn.Module`. Its `forward` is the implementation.

A `Record` is the content of a case. A layer's case has the layer as its first argument, with the name of its class as
`module:qualname`, and with its attributes. A *framework's own* layer is one such as `torch.nn.Linear`.

A module *offers* what it defines or lists in `__all__`, and not what it only imports from a library.
`find_allowed_in_module` finds only what is offered, whereas `follow_path` finds any dotted name.
"""

from collections.abc import Collection, Sequence
from types import ModuleType
from typing import Any, NamedTuple, cast

from optrace.model.errors import Unsupported
from optrace.model.nodes import find_tagged
from optrace.model.protocols import Function, LayerRunning
from optrace.model.record import JsonNode, Record
from optrace.runtime import adapters
from optrace.runtime.layers import is_layer_case
from optrace.runtime.names import find_allowed_in_module, find_in_imported_module, follow_path, is_layer_class
from optrace.runtime.objects.classes import find_class, is_unrelated_namesake


class RecordedLayer(NamedTuple):
    """The layer that was called in a case."""

    record: Record
    framework: str
    class_name: str
    attributes: dict[str, JsonNode]  # as JSON

    @property
    def class_path(self) -> str:
        """The name of the class within its module."""
        return self.class_name.partition(":")[2].rpartition("<locals>.")[2]

    def forward_of(self, cls: type) -> Function:
        """Return the function that runs the case on this class."""
        drew_random_numbers = self.record.random
        return cast("LayerRunning", adapters.load(self.framework)).forward_of(cls, drew_random_numbers)

    def find_forward_in(self, module: ModuleType) -> Function | None:
        """Return the `forward` of the class that the user's module offers under the layer's name, or None."""
        cls = find_allowed_in_module(module, self.class_path)
        # An unrelated namesake has the name of the recorded class, but needs attributes that were not recorded.
        if not is_layer_class(cls) or is_unrelated_namesake(cls, self.class_name, self.attributes):
            return None
        return self.forward_of(cls)

    def is_only_imported_by(self, module: ModuleType) -> bool:
        """Return whether the module has a class of the layer's name, but does not offer it."""
        return is_layer_class(follow_path(module, self.class_path)) and not find_allowed_in_module(
            module, self.class_path
        )

    def find_forward_in_used_classes(self, modules: Sequence[ModuleType]) -> Function | None:
        """Return the `forward` of the layer's class, which the user's modules may use without defining it, or None.

        A class of that name in `modules` is preferred. Otherwise the class is looked up in the module that defined it
        in the recorded run, such as `torch.nn`, if that module has been imported. So `modules` may be empty.
        """
        adapters.load(self.framework)  # The framework's own layers are found only once it is imported.
        try:
            cls = find_class(self.class_name, modules, self.attributes)
        except Unsupported:
            return None
        return self.forward_of(cls) if is_layer_class(cls) else None

    def find_forward_in_framework(self) -> Function | None:
        """Return the layer's `forward` if it and all that it contains are the framework's own, or else None."""
        if not self.class_name.startswith(f"{self.framework}."):
            return None
        adapters.load(self.framework)
        # The layer's PyTorch hooks do not matter, since only its `forward` runs.
        parts = [node for name, node in self.attributes.items() if not name.endswith("_hooks")]
        # These are the classes and functions that the attributes refer to. Each must belong to the framework, and be
        # one that the framework's adapter declares safe for a case file to use.
        classes_and_functions = map(find_in_imported_module, find_tagged(parts, "name"))
        if all(map(adapters.is_harmless_framework_value, classes_and_functions)):
            return self.find_forward_in_used_classes(modules=())
        return None


def recorded_layer_of(record: Record) -> RecordedLayer | None:
    """Return the layer that was called, or None if the case is of another op."""
    first_argument: Any = record.args[0] if record.args and is_layer_case(record) else None
    match first_argument:
        case {"type": str(kind), "value": {"dict": {"class": {"name": str(class_name)}} as attributes}}:
            return RecordedLayer(record, kind.partition(".")[0], class_name, attributes)
    return None


def forward_if_layer_class(record: Record, given: Any) -> Any:
    """Return the `forward` of `given` if that is a layer's class and the case is a layer's. Else return `given`."""
    layer = recorded_layer_of(record)
    return layer.forward_of(given) if layer and is_layer_class(given) else given


def defines_layer_among(module: ModuleType, op_names: Collection[str]) -> bool:
    """Return whether the module defines the class of a layer that has one of these names."""
    return any(is_layer_class(find_allowed_in_module(module, name)) for name in op_names)
