"""The stand-in for a recorded object whose class the implementation's module lacks.

If the implementation needs more of the object than its attributes, `Unsupported` is raised and the case is skipped.
"""

from collections.abc import Mapping
from functools import lru_cache
from types import SimpleNamespace
from typing import Any, ClassVar, NoReturn

from optrace.model.errors import Unsupported, did_you_mean
from optrace.runtime.objects.plain import may_have_plain_classes


class LackingMember(Unsupported, AttributeError):
    """The error for an attribute that was not recorded, and that the missing class may have, such as a method."""


class RecordedAttributes(SimpleNamespace):
    """A namespace of an object's recorded attributes. A case is declined if it needs more of the object than those."""

    _why_no_class: ClassVar[str]
    _is_implemented_layer: ClassVar[bool]

    def __getattr__(self, name: str) -> NoReturn:
        suggestion = did_you_mean(name, vars(self))
        message = f"{type(self).__name__} has no recorded attribute {name!r}{suggestion}"
        # A function that stands in for a layer has no use for the layer's class, so the mistake is the function's.
        if self._is_implemented_layer:
            raise AttributeError(message)
        raise LackingMember(f"{message}, and {self._why_no_class}")

    def _decline(self, *_: Any, **__: Any) -> NoReturn:
        raise Unsupported(self._why_no_class)

    __call__ = __getitem__ = __setitem__ = __iter__ = __len__ = __contains__ = _decline

    def __bool__(self) -> bool:
        return True


def make_namespace(
    class_name: str, attributes: Mapping[str, Any], why_no_class: str, is_implemented_layer: bool
) -> RecordedAttributes:
    """Return a namespace with these attributes, in place of an instance of the class `module:qualname`.

    `is_implemented_layer` says that the object is the very layer whose call is replayed.
    """
    # An object without attributes is nothing but its class, and a file or a process is more than its attributes.
    if not attributes or not may_have_plain_classes(class_name.partition(":")[0]):
        raise Unsupported(why_no_class)
    namespace = _namespace_class(class_name, why_no_class, is_implemented_layer)()
    vars(namespace).update(attributes)
    return namespace


@lru_cache(1024)
def _namespace_class(class_name: str, why_no_class: str, is_implemented_layer: bool) -> type[RecordedAttributes]:
    """Return a subclass that is named like the missing class, so that messages and cases give the recorded name."""
    module, _, qualname = class_name.partition(":")
    members = {
        "__module__": module,
        "__qualname__": qualname,
        "_why_no_class": why_no_class,
        "_is_implemented_layer": is_implemented_layer,
    }
    return type(qualname.rpartition(".")[2], (RecordedAttributes,), members)
