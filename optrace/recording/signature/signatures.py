"""Recognising a call. All that two calls with one signature have in common is worked out once in a process."""

from collections.abc import Callable, Hashable, Mapping
from functools import cached_property, lru_cache
from operator import call
from typing import Any, NamedTuple, TypeAlias, cast

import msgspec

from optrace.model.nodes import leaves, tag_of
from optrace.model.op import Hints, Op
from optrace.model.protocols import Stateful
from optrace.model.record import FORMAT, Node, Outcome, Record, Tensor, positional_names
from optrace.recording.signature.aliasing import Aliasing, Extents
from optrace.recording.signature.naming import Namer
from optrace.recording.sources import Source
from optrace.runtime import adapters
from optrace.runtime.adapters import describe
from optrace.runtime.bounded_cache import BoundedCache
from optrace.runtime.flatten import ArgumentWalk, Key, SelfArgument, Verbatim, to_node
from optrace.runtime.stored_tensors import container_arguments
from optrace.store.case_file import CaseTemplate, render_head, render_tail

Changes: TypeAlias = tuple[tuple[str, Tensor], ...]  # the inputs that a call changed, as it left them

_STATISTICS_BYTES = 1 << 20  # schemas miss some writes to running statistics, and checking small inputs is cheap
_NO_DATA = {"tensor", "unknown", "name", "object", "enum", "namedtuple"}


class Side:
    """The inputs or the outputs of a call: each distinct tensor, and where the walk finds it."""

    def __init__(self, namer: Namer) -> None:
        self.namer = namer
        self.tensors = namer.tensors()
        self._picks = picks = list(namer.picks.values())
        start, stop = (picks[0], picks[-1] + 1) if picks else (0, 0)
        self._run = slice(start, stop) if stop - start == len(picks) else None
        self.takes_all = len(picks) == len(namer.names)

    @cached_property
    def sources(self) -> list[Source]:
        return [Source(tensor) for tensor in self.tensors.values()]

    def pick(self, occurrences: list[Any]) -> list[Any]:
        return occurrences[self._run] if self._run else [occurrences[index] for index in self._picks]


class Signature(Side):
    def __init__(self, op: Op, key: Key, family: "_Family", aliasing: Aliasing) -> None:
        positional, keywords, by_keyword, hints, params = (*key[1:], (), (), (), ())[:5]
        namer = Namer(op, dict(hints) if callable(op.hints) else op.hints, family.extents.tensors, aliasing, None)
        names = positional_names(op.parameters, len(positional))
        args = [namer.node(item, name) for name, item in zip(names, positional, strict=True)]
        kwargs = {name: namer.node(item, name) for name, item in zip(keywords, by_keyword, strict=True)}
        super().__init__(namer)
        self.op, self.extents, self.aliasing = op, family.extents, aliasing
        defaults = {name: node for name, node in _defaults(op).items() if name not in names and name not in kwargs}
        self.record = Record(
            FORMAT, op.name, op.source, op.parameters[: len(args)], args, kwargs,
            params=defaults | {name: to_node(item) for name, item in params},
            state={name: state for name, part in family.frameworks.items() if (state := part.state())},
            criteria=op.criteria,
            random=op.random,
            uninitialised=op.uninitialised,
            meta=msgspec.to_builtins(dict(op.meta), enc_hook=str) if op.meta else {},
            tensors=CaseTemplate.slots(self.tensors),
        )  # fmt: skip
        self.template = CaseTemplate(render_head(self.record))
        # A framework's own ops get copies of their lists, so they can store nothing in them.
        self.containers = {} if op.framework else container_arguments(self.record.named_arguments)

    @cached_property
    def watched(self) -> list["Watched"]:
        described = self.pick(list(self.extents.tensors))
        return [*map(Watched, self.tensors, self.sources, described, map(self._may_change, self.tensors.values()))]

    def _may_change(self, tensor: Tensor) -> bool:
        """Reading a model's weights a second time on every call would nearly double the cost of keeping them."""
        is_vouched_for = self.op.declares_writes and tensor.role is None and not self.aliasing
        return tensor.role != "scratch" and not (is_vouched_for and tensor.nbytes > _STATISTICS_BYTES)

    def ending(self, result: Any, stored: Mapping[str, Any] | None, walk: ArgumentWalk) -> "Ending":
        """`walk` has the inputs already, since outputs may alias them."""
        key = (self, walk.keys((result, *stored.values())), *stored) if stored else (self, walk.keys((result,)))
        first = _returns.get(key) or _returns.put(key, self._first_ending(key, walk))
        aliasing = first.extents.aliasing(walk.tensors, walk.addresses)
        if aliasing == first.aliasing:
            return first
        variant = (first, aliasing)
        return _endings.get(variant) or _endings.put(variant, Ending(key, first.extents, aliasing))

    def _first_ending(self, key: Key, walk: ArgumentWalk) -> "Ending":
        inputs = self.extents.tensors
        extents = Extents([*inputs, *map(describe, walk.tensors[len(inputs) :])], walk.addresses, len(inputs))
        return Ending(key, extents, extents.aliasing(walk.tensors, walk.addresses))


class Ending(Side):
    """One way in which calls of a signature return."""

    def __init__(self, key: Key, extents: Extents, aliasing: Aliasing) -> None:
        signature, (result, *stored), *paths = key
        namer = Namer(signature.op, signature.namer.hints, extents.tensors, aliasing, signature.namer)
        self._result, self.extents, self.aliasing = namer.node(result, "result"), extents, aliasing
        self._stored = {path: namer.node(item, path) for path, item in zip(paths, stored, strict=True)}
        super().__init__(namer)
        self._templates: BoundedCache[Changes, CaseTemplate] = BoundedCache(16)

    def template(self, changes: Changes) -> CaseTemplate:
        return self._templates.get(changes) or self._templates.put(changes, self._render(changes))

    def _render(self, changes: Changes) -> CaseTemplate:
        outcome = Outcome(
            self._result, CaseTemplate.slots(self.tensors), CaseTemplate.slots(dict(changes)), self._stored
        )
        return CaseTemplate(render_tail(outcome))


class Watched(NamedTuple):
    """An input, which is looked at again after the call."""

    name: str
    source: Source
    described: Tensor
    may_change: bool


class _Family:
    """The calls whose arguments look alike. Aliasing and the frameworks' state may still tell them apart."""

    __slots__ = ("extents", "frameworks", "latest", "snapshot")

    def __init__(self, op: Op, walk: ArgumentWalk) -> None:
        self.extents = Extents([describe(live) for live in walk.tensors], walk.addresses, len(walk.tensors))
        self.frameworks, self.snapshot = _stateful(op.framework, *{t.framework for t in self.extents.tensors})
        self.latest: tuple[Hashable, Signature] = (None, cast(Signature, None))


_families: BoundedCache[Key, _Family] = BoundedCache(4096)
_signatures: BoundedCache[Hashable, Signature] = BoundedCache(4096)
_returns: BoundedCache[Key, Ending] = BoundedCache(
    4096
)  # the first of those that look alike; aliasing may tell others apart
_endings: BoundedCache[Hashable, Ending] = BoundedCache(4096)


def signature_of(
    op: Op, args: tuple[Any, ...], kwargs: dict[str, Any], params: Mapping[str, Any] | None, walk: ArgumentWalk
) -> Signature:
    key = (op, walk.keys(args)) if op.is_plain and not (kwargs or params) else _full_key(op, args, kwargs, params, walk)
    family = _families.get(key) or _families.put(key, _Family(op, walk))
    variant = (family.extents.aliasing(walk.tensors, walk.addresses), family.snapshot())
    latest, signature = family.latest
    if variant != latest:  # comparing is quicker than hashing
        known = _signatures.get((family, variant))
        signature = known or _signatures.put((family, variant), Signature(op, key, family, variant[0]))
        family.latest = variant, signature
    return signature


def _full_key(
    op: Op, args: tuple[Any, ...], kwargs: dict[str, Any], params: Mapping[str, Any] | None, walk: ArgumentWalk
) -> Key:
    hints: Hashable = ()
    if not op.is_plain:
        args, kwargs, hints = _prepare(op, args, kwargs)
    extra = tuple(zip(params, ArgumentWalk().keys(params.values()), strict=True)) if params else ()
    return (op, walk.keys(args), tuple(kwargs), walk.keys(kwargs.values()), hints, extra)


def _prepare(op: Op, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, Any, Hashable]:
    """The arguments with `self` marked and contexts left out, and this call's hints."""
    hints: Hints = op.hints(*args, **kwargs) if callable(op.hints) else op.hints
    contexts = {name: Verbatim(("context", name)) for name, hint in hints.items() if hint.role == "context"}
    if contexts:
        named = (contexts.get(name, value) for name, value in zip(op.parameters, args, strict=False))
        args = (*named, *args[len(op.parameters) :])
        kwargs = {name: contexts.get(name, value) for name, value in kwargs.items()}
    if op.is_method and args:
        args = (SelfArgument(args[0]), *args[1:])
    return args, kwargs, tuple(hints.items()) if callable(op.hints) else ()


@lru_cache(64)
def _stateful(*used: str | None) -> tuple[dict[str, Stateful], Callable[[], Hashable]]:
    """The frameworks that have settings, and one function that takes a snapshot of them all."""
    frameworks = {name: part for name in sorted(filter(None, used)) if (part := adapters.stateful(name))}
    snapshots = [part.snapshot for part in frameworks.values()]
    return frameworks, snapshots[0] if len(snapshots) == 1 else lambda: tuple(map(call, snapshots))


@lru_cache(4096)
def _defaults(op: Op) -> dict[str, Node]:
    """Those that are data. For a sentinel or a function, an implementation has its own."""
    nodes = {
        name: to_node(key) for name, key in zip(op.defaults, ArgumentWalk().keys(op.defaults.values()), strict=True)
    }
    return {name: node for name, node in nodes.items() if not any(tag_of(leaf) in _NO_DATA for _, leaf in leaves(node))}
