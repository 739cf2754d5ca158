"""Withholding credentials and private strings, which means leaving them out of the description of a call.

The work is done on *keys*. A key is a hashable form of an argument without its tensors' values. A string is its own
key. A container's key is a tuple that starts with a tag, such as "list", and ends with a tuple of its items' keys. A
*path*, such as `self.config.name`, says where a value lies in an argument.

Two kinds of string or bytes are withheld:
- A credential, always. That is a string under a name such as `api_key`, or any string that contains a credential.
- A private string, unless the call's tensor values are recorded too. That is any string inside an object, except for a
  short setting such as "silu".

Nothing is withheld from an argument that is *marked real*. The user marks it with the hint `Arg(real=True)`, which says
that replay needs the argument's actual value.
"""

import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from optrace.model.nodes import DICT_TAGS, SEQUENCE_TAGS, WITHHELD_CREDENTIAL, WITHHELD_TEXT, path_suffix_for_key
from optrace.model.op import Hints
from optrace.recording.signature.caches import SignatureCache
from optrace.recording.signature.credentials import has_credential, is_credential_name
from optrace.runtime import adapters
from optrace.runtime.flatten import CacheKey
from optrace.runtime.key_to_json import to_node

# The strings that count as settings, and not as private.
_SETTING = re.compile(
    r"[!-?A-~]{0,64}"  # one short ASCII word that is no e-mail address
    r"|\W{1,8}"  # a separator
    r"|(?=.*->)[a-zA-Z0-9_ ,.()*>-]{1,128}"  # a pattern for einsum or einops
)
_LONGEST_NAME = 128  # characters; a longer string is taken for data, and not tested as a credential's name


class _Position(NamedTuple):
    """Where a value lies in an argument."""

    path: str
    is_under_credential_name: bool = False
    is_in_object: bool = False

    def below(self, step: str, name: CacheKey = None, is_in_object: bool = False) -> "_Position":
        """Return the position of an item of the container that is at this position.

        `step` is the text to add to the path, such as `[0]`. `name` is the item's name, if it has one.
        """
        is_credential = isinstance(name, str) and len(name) <= _LONGEST_NAME and is_credential_name(name)
        is_under_credential_name = self.is_under_credential_name or is_credential
        return _Position(self.path + step, is_under_credential_name, self.is_in_object or is_in_object)


_ROOT = _Position("")

# The results of withholding for objects that have no credentials, by the object's key and `keeps_private_strings`. Each
# call with a new shape is described anew, but has the same layer objects. Searching those again would double the cost.
_objects: SignatureCache[tuple[CacheKey, bool], CacheKey] = SignatureCache(4096)


class SecretRemover:
    """Replaces the strings that must not be written, in the arguments and the result of a call.

    `arguments` has the name and the key of each argument. The object is reused for later calls with equal keys.
    """

    def __init__(self, hints: Hints, keeps_private_strings: bool, arguments: Iterable[tuple[str, CacheKey]]) -> None:
        self._real_paths = [path for path, hint in hints.items() if hint.real] if hints else []
        self._keeps_private_strings = keeps_private_strings
        self.credentials: set[str] = set()  # the strings under credentials' names
        self.has_arguments_with_text = False
        for name, key in arguments:
            if _may_have_text(key):
                self.has_arguments_with_text = True
                self.credentials.update(self._find_credentials(key, _ROOT.below(name, name)))
        self._can_use_cache = not self._real_paths and not self.credentials

    def withhold(self, key: CacheKey, name: str) -> CacheKey:
        """Return the key of the argument or result with this name, with a marker for each string that is withheld."""
        return self._withhold(key, _ROOT.below(name, name)) if _may_have_text(key) else key

    def _find_credentials(self, key: CacheKey, position: _Position) -> Iterator[str]:
        text = _text_of(key)
        if text is not None:
            if text and position.is_under_credential_name and not self._is_marked_real(position.path):
                yield text
        elif self._cached_result(key, position) is None:  # An object in the cache has no credential.
            for item, item_position in _items_of(key, position):
                yield from self._find_credentials(item, item_position)

    def _cached_result(self, key: CacheKey, position: _Position) -> CacheKey:
        """Return the cached result of withholding for this object, or None."""
        return _objects.get((key, self._keeps_private_strings)) if _is_cacheable_object(key, position) else None

    def _withhold(self, key: CacheKey, position: _Position) -> CacheKey:
        if not (self._can_use_cache and _is_cacheable_object(key, position)):
            return self._withhold_uncached(key, position)
        withheld = self._cached_result(key, position)
        if withheld is None:
            withheld = self._withhold_uncached(key, position)
            # A result may have a credential even if no argument does.
            if not any(self._find_credentials(key, position)):
                _objects.put((key, self._keeps_private_strings), withheld)
        return withheld

    def _withhold_uncached(self, key: CacheKey, position: _Position) -> CacheKey:
        text = _text_of(key)
        if text is not None:
            reason = self._why_withheld(text, position)
            return key if reason is None else ("omitted", reason)
        items = _items_of(key, position)
        if not items:
            return key
        *tag_and_names, _ = key
        if key[0] in DICT_TAGS:  # A dict's names may need withholding too.
            _, names, _ = key
            tag_and_names[1] = tuple(self._withhold(name, position) for name in names)
        return (*tag_and_names, tuple(self._withhold(item, item_position) for item, item_position in items))

    def _why_withheld(self, text: str, position: _Position) -> str | None:
        if not text or self._is_marked_real(position.path):
            return None
        if position.is_under_credential_name or has_credential(text, self.credentials):
            return WITHHELD_CREDENTIAL
        if position.is_in_object and not self._keeps_private_strings and not _SETTING.fullmatch(text):
            return WITHHELD_TEXT
        return None

    def _is_marked_real(self, path: str) -> bool:
        return any(path == real or path.startswith((f"{real}.", f"{real}[")) for real in self._real_paths)


def _is_cacheable_object(key: CacheKey, position: _Position) -> bool:
    """Return whether the key is that of an object or a layer, and what is withheld does not depend on its path."""
    return type(key) is tuple and key[0] in ("object", "type") and not position.is_under_credential_name


def _may_have_text(key: CacheKey) -> bool:
    """Return False for the key of a tensor, a number, None, or a sequence of those, as most arguments are."""
    if type(key) is not tuple:
        return type(key) is str
    tag = key[0]
    if tag == "list" or tag in SEQUENCE_TAGS:
        return any(map(_may_have_text, key[-1]))
    return type(tag) is str and tag not in ("float", "bool")


def _text_of(key: CacheKey) -> str | None:
    """Return the content of the key of a string or of bytes, and None for any other key."""
    if type(key) is str:
        return key
    if type(key) is tuple and key[0] == "bytes":
        return bytes.fromhex(key[1]).decode("latin-1")
    return None


def _items_of(key: CacheKey, position: _Position) -> list[tuple[CacheKey, _Position]]:
    """Return the key and the position of each item of a container. The list is empty if no item can be a string."""
    if not _may_have_text(key):
        return []
    match key:
        case ("object" | "namedtuple" as tag, _, names, items):
            positions = [position.below(f".{name}", name, is_in_object=tag == "object") for name in names]
        # The tag "type" is for a class that the user registered, or a framework's, with a `kind` like "torch.module".
        case ("type", kind, items) if kind.partition(".")[0] in adapters.supported_frameworks():
            positions = [_Position(position.path, is_in_object=True)]  # a layer named `token` is no credential
        case ("type", _, items):
            positions = [position.below("", is_in_object=True)]
        case (tag, names, items) if tag in DICT_TAGS:
            positions = [position.below(path_suffix_for_key(to_node(name)), name) for name in names]
        case (tag, items) if tag == "list" or tag in SEQUENCE_TAGS:
            names = _names_in_sequence(items, is_in_sequence=position.path.endswith("]"))
            positions = [position.below(f"[{index}]", name) for index, name in enumerate(names)]
        case _:
            return []
    return list(zip(items, positions, strict=True))


def _names_in_sequence(items: tuple[CacheKey, ...], is_in_sequence: bool) -> list[CacheKey]:
    """Return the name of each item of a list or tuple, or None for an item that has none.

    In two cases an item is named by the item before it: in a pair inside a list, as with HTTP headers, and after a
    command-line option such as `--token`.
    """
    is_pair = is_in_sequence and len(items) == 2
    names: list[CacheKey] = [None]
    for previous in items[:-1]:
        is_option = type(previous) is str and previous.startswith("-") and "=" not in previous
        names.append(previous if is_pair or is_option else None)
    return names
