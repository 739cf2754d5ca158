"""Recognising a call. All that two calls with one signature have in common is worked out once."""

from collections.abc import Hashable, Mapping, Sequence
from functools import cached_property
from typing import Any, TypeAlias

import msgspec
from msgspec.structs import replace

from optrace.model.nodes import tagged
from optrace.model.op import Hints, Op
from optrace.model.record import FORMAT, Node, Outcome, Record, Tensor, padded
from optrace.recording.aliasing import Aliasing, Extents
from optrace.recording.naming import Namer
from optrace.runtime import adapters
from optrace.runtime.adapters import describe
from optrace.runtime.flatten import Key, Self, Verbatim, Walk, to_node
from optrace.runtime.holdings import containers_of
from optrace.runtime.memo import Memo
from optrace.store.case_file import Template, render_head, render_tail

Changes: TypeAlias = tuple[tuple[str, Tensor], ...]  # the inputs that a call changed, as it left them


class Side:
    """The inputs or the outputs of a call: each distinct tensor, and where the walk finds it."""

    def __init__(self, namer: Namer) -> None:
        self.namer = namer
        self.tensors = namer.tensors()
        self._picks = list(namer.picks.values())
        self._takes_all = len(self._picks) == len(namer.names)

    def pick(self, occurrences: list[Any]) -> list[Any]:
        return occurrences if self._takes_all else [occurrences[index] for index in self._picks]

    @cached_property
    def logged(self) -> list[dict[str, Any]]:
        """What a log line says of each tensor, but for its address."""
        return [
            {"name": name, "dtype": t.dtype, "shape": t.shape, "device": t.device, "extent": t.extent}
            | ({"strides": t.strides} if t.strides else {})
            for name, t in self.tensors.items()
        ]


class Signature(Side):
    def __init__(self, op: Op, key: Key, extents: Extents, aliasing: Aliasing, frameworks: Sequence[str]) -> None:
        _, positional, keywords, by_keyword, hints, params = key
        namer = Namer(op, dict(hints) if callable(op.hints) else op.hints, extents.tensors, aliasing, None)
        names = op.parameters[: len(positional)]
        every_name = padded(names, len(positional))
        args = [namer.node(item, name) for name, item in zip(every_name, positional, strict=True)]
        kwargs = {name: namer.node(item, name) for name, item in zip(keywords, by_keyword, strict=True)}
        super().__init__(namer)
        self.op = op
        self.extents = extents
        passed = dict(zip(every_name, args, strict=True)) | kwargs
        self.arguments = {name: node for name, node in passed.items() if not tagged(node, "tensor")}
        states = {name: adapters.load(name).state() for name in frameworks}
        self.record = Record(
            FORMAT, op.name, op.source, names, args, kwargs,
            params=_plain({name: value for name, value in op.defaults.items() if name not in passed})
            | {name: to_node(item) for name, item in params},
            state={name: state for name, state in states.items() if state},
            criteria=op.criteria,
            random=op.random,
            uninitialised=op.uninitialised,
            meta=msgspec.to_builtins(dict(op.meta), enc_hook=str),
            tensors=self.tensors,
        )  # fmt: skip

    @cached_property
    def containers(self) -> dict[str, int]:
        """A framework's own ops get copies of their lists, so they can store nothing in them."""
        return {} if self.op.framework else containers_of(self.record)

    @cached_property
    def template(self) -> Template:
        return Template(render_head(replace(self.record, tensors=Template.slots(self.tensors))))


class Ending(Side):
    """One way in which calls of a signature return."""

    def __init__(self, signature: Signature, key: Key, extents: Extents, aliasing: Aliasing) -> None:
        namer = Namer(signature.op, signature.namer.hints, extents.tensors, aliasing, signature.namer)
        _, paths, (result, *stored) = key
        self.result = namer.node(result, "result")
        self.stored = {path: namer.node(item, path) for path, item in zip(paths, stored, strict=True)}
        super().__init__(namer)
        self._templates: Memo[Changes, Template] = Memo(16)

    @cached_property
    def name(self) -> str:
        return self.template(()).name

    def template(self, changes: Changes) -> Template:
        if changes not in self._templates:
            outcome = Outcome(self.result, Template.slots(self.tensors), Template.slots(dict(changes)), self.stored)
            self._templates.put(changes, Template(render_tail(outcome)))
        return self._templates[changes]


class _Family:
    """The calls whose arguments look alike. Aliasing and the frameworks' state may still tell them apart."""

    def __init__(self, op: Op, walk: Walk) -> None:
        self.extents = Extents([describe(live) for live in walk.tensors], walk.addresses, len(walk.tensors))
        used = {tensor.framework for tensor in self.extents.tensors} | {op.framework}
        self.frameworks = sorted(name for name in used if name and hasattr(adapters.load(name), "snapshot"))
        self.snapshots = [adapters.load(name).snapshot for name in self.frameworks]


class Signatures:
    def __init__(self) -> None:
        self._families: Memo[Key, _Family] = Memo(4096)
        self._signatures: Memo[Hashable, Signature] = Memo(4096)
        self._extents: Memo[Hashable, Extents] = Memo(4096)
        self._endings: Memo[Hashable, Ending] = Memo(4096)

    def of_call(
        self, op: Op, args: tuple[Any, ...], kwargs: dict[str, Any], params: Mapping[str, Any] | None, walk: Walk
    ) -> Signature:
        hints: Any = ()
        if not op.is_plain:
            args, kwargs, hints = _prepare(op, args, kwargs)
        extra = tuple(zip(params, Walk().keys(params.values()), strict=True)) if params else ()
        key = (op, walk.keys(args), tuple(kwargs), walk.keys(kwargs.values()) if kwargs else (), hints, extra)
        family = self._families.get(key) or self._families.put(key, _Family(op, walk))
        aliasing = family.extents.aliasing(walk.tensors, walk.addresses)
        variant: tuple[Hashable, ...] = (family, aliasing)
        for snapshot in family.snapshots:
            variant += (snapshot(),)
        return self._signatures.get(variant) or self._signatures.put(
            variant, Signature(op, key, family.extents, aliasing, family.frameworks)
        )

    def of_result(self, signature: Signature, result: Any, stored: Mapping[str, Any], walk: Walk) -> Ending:
        """`walk` has the inputs already, since outputs may alias them."""
        key = (signature, tuple(stored), walk.keys((result, *stored.values())))
        extents = self._extents.get(key)
        if extents is None:
            inputs = signature.extents.tensors
            described = [*inputs, *map(describe, walk.tensors[len(inputs) :])]
            extents = self._extents.put(key, Extents(described, walk.addresses, len(inputs)))
        variant = (extents, extents.aliasing(walk.tensors, walk.addresses))
        return self._endings.get(variant) or self._endings.put(variant, Ending(signature, key, *variant))


def _prepare(op: Op, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, Any, Hashable]:
    """The arguments with `self` marked and contexts left out, and this call's hints."""
    hints: Hints = op.hints(*args, **kwargs) if callable(op.hints) else op.hints
    contexts = {name: Verbatim(("context", name)) for name, hint in hints.items() if hint.role == "context"}
    if contexts:
        named = (contexts.get(name, value) for name, value in zip(op.parameters, args, strict=False))
        args = (*named, *args[len(op.parameters) :])
        kwargs = {name: contexts.get(name, value) for name, value in kwargs.items()}
    if op.is_method and args:
        args = (Self(args[0]), *args[1:])
    return args, kwargs, tuple(hints.items()) if callable(op.hints) else ()


def _plain(defaults: Mapping[str, Any]) -> dict[str, Node]:
    """The defaults that are data. For a sentinel or a function, an implementation has its own."""
    nodes = {name: to_node(key) for name, key in zip(defaults, Walk().keys(defaults.values()), strict=True)}
    others = ("tensor", "unknown", "name", "object", "enum", "namedtuple")
    return {name: node for name, node in nodes.items() if not any(tagged(node, tag) for tag in others)}
