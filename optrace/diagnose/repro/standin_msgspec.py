"""A stand-in for `msgspec`, for a script that shows a kernel's failure where optrace is not installed.

It has only as much as reading and writing a case needs. It checks nothing, because the script reads only the files that
optrace wrote for it.
"""

import dataclasses
import json as _json
from dataclasses import field as field
from dataclasses import replace as replace
from functools import partial
from types import SimpleNamespace, UnionType
from typing import Any, ClassVar, Union, get_args, get_origin

Raw = bytes
force_setattr = object.__setattr__


class Struct:
    """A base class that makes each subclass a frozen dataclass.

    `_tag` is the JSON field and value by which a subclass is told from the other members of a union.
    """

    __struct_fields__: ClassVar[tuple[str, ...]]
    _tag: ClassVar[dict[str, str]]

    def __init_subclass__(cls, tag: str = "", tag_field: str = "", **_: Any) -> None:
        frozen: Any = dataclasses.dataclass(frozen=True)(cls)
        cls.__struct_fields__ = tuple(member.name for member in dataclasses.fields(frozen))
        cls._tag = {tag_field: tag} if tag else {}


def asdict(struct: Struct) -> dict[str, Any]:
    return {name: getattr(struct, name) for name in struct.__struct_fields__}


def convert(value: Any, hint: Any) -> Any:
    """Return decoded JSON as an instance of `hint`, which is a type annotation."""
    origin = get_origin(hint) or hint
    parts = get_args(hint)
    if origin in (Union, UnionType):
        return convert(value, next((part for part in parts if _fits(value, part)), Any))
    if not _fits(value, hint):
        return value
    if origin is dict:
        return {key: convert(item, parts[1]) for key, item in value.items()}
    if origin in (list, tuple):
        return origin(convert(item, parts[0]) for item in value)
    given_fields = [member for member in dataclasses.fields(hint) if member.name in value]
    return hint(**{member.name: convert(value[member.name], member.type) for member in given_fields})


def _fits(value: Any, hint: Any) -> bool:
    """Return whether `hint` is a struct or a container type that this JSON object or array can become."""
    origin = get_origin(hint) or hint
    if isinstance(origin, type) and issubclass(origin, Struct):
        return isinstance(value, dict) and origin._tag.items() <= value.items()
    if isinstance(value, dict):
        return origin is dict
    return isinstance(value, list) and origin in (list, tuple)


def _encode(value: Any) -> bytes:
    return _json.dumps(value, default=lambda struct: struct._tag | asdict(struct)).encode()


def _decode(text: bytes, type: Any = Any) -> Any:
    return convert(_json.loads(text), type)


def to_builtins(value: Any) -> Any:
    return _decode(_encode(value))


json = SimpleNamespace(
    encode=_encode,
    decode=_decode,
    Encoder=partial(SimpleNamespace, encode=_encode),
    Decoder=lambda hint: SimpleNamespace(decode=partial(_decode, type=hint)),
)
