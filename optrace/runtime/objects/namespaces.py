"""The stand-in for a recorded object whose class cannot be found at replay.

The stand-in has only the object's attributes. If the replayed code needs more, such as a method, `Unsupported` is
raised, which makes replay skip the case.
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
    """A namespace with an object's recorded attributes. Any other use of it, such as a call, skips the case."""

    _why_no_class: ClassVar[str]  # the message that says why the class was not found
    _is_replayed_layer: ClassVar[bool]  # see `make_namespace`

    def __getattr__(self, name: str) -> NoReturn:
        suggestion = did_you_mean(name, vars(self))
        message = f"{type(self).__name__} has no recorded attribute {name!r}{suggestion}"
        # A user's function that replaces a layer is expected to need only the layer's attributes. So a wrong name is a
        # bug in that function, and no reason to skip the case.
        if self._is_replayed_layer:
            raise AttributeError(message)
        raise LackingMember(f"{message}, and {self._why_no_class}")

    def _skip_case(self, *_: Any, **__: Any) -> NoReturn:
        raise Unsupported(self._why_no_class)

    __call__ = __getitem__ = __setitem__ = __iter__ = __len__ = __contains__ = _skip_case

    def __bool__(self) -> bool:
        return True


def make_namespace(
    class_name: str, attributes: Mapping[str, Any], why_no_class: str, is_replayed_layer: bool
) -> RecordedAttributes:
    """Return a namespace with these attributes, in place of an instance of the class `module:qualname`.

    `why_no_class` is the message that says why the class was not found. `is_replayed_layer` says that the case is a
    call of a model's layer, such as an `nn.Module`, and that this object is that layer. Raises `Unsupported` if a
    namespace cannot stand in for the object.
    """
    # An empty namespace would be useless. And most objects of the standard library, such as files and processes, have
    # state that their attributes do not show.
    if not attributes or not may_have_plain_classes(class_name.partition(":")[0]):
        raise Unsupported(why_no_class)
    namespace = _namespace_class(class_name, why_no_class, is_replayed_layer)()
    vars(namespace).update(attributes)
    return namespace


@lru_cache(1024)
def _namespace_class(class_name: str, why_no_class: str, is_replayed_layer: bool) -> type[RecordedAttributes]:
    """Return a subclass that is named like the missing class, so that messages and cases give the recorded name."""
    module, _, qualname = class_name.partition(":")
    members = {
        "__module__": module,
        "__qualname__": qualname,
        "_why_no_class": why_no_class,
        "_is_replayed_layer": is_replayed_layer,
    }
    return type(qualname.rpartition(".")[2], (RecordedAttributes,), members)
