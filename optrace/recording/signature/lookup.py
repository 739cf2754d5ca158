"""Finding the signature of a running call, quickly if the call is like an earlier one.

A signature describes a call without its tensors' values: it has the op, the tensors' shapes and dtypes, and the other
arguments. One scan of the arguments makes the call's *key*, which is a hashable form of those facts. The calls that
have one key form a *family*. They can still need different signatures, because they can differ in their aliasing (which
tensors share memory), and in the frameworks' settings, such as autocast.

*Hints* are the `Arg` objects that declare facts about an op's arguments. An op has either fixed hints, or a function
that computes them from each call's arguments.
"""

import operator
from collections.abc import Callable, Hashable, Mapping
from functools import lru_cache
from typing import Any, TypeAlias

from optrace.model.op import Hints, Op
from optrace.model.protocols import Stateful
from optrace.recording.signature.aliasing import AliasFinder, Aliasing
from optrace.recording.signature.caches import SignatureCache, limit_memory_of_caches
from optrace.recording.signature.signatures import CallKey, Signature
from optrace.runtime import adapters
from optrace.runtime.adapters import describe
from optrace.runtime.bounded_cache import BoundedCache
from optrace.runtime.flatten import ArgumentScanner, MethodInstance, ReadyMadeKey
from optrace.runtime.stack import call_user_function

# A call's key. It has either the six items that `full_key` returns, or only the first two: the op, and the keys of the
# positional arguments. `CallKey` has the same fields, but every call makes a key, and a plain tuple is quicker to make.
CallKeyFields: TypeAlias = tuple[Any, ...]

# What tells the signatures of a family apart: the aliasing, a snapshot of the frameworks' settings, and whether the
# case keeps the strings inside objects, which may be private.
_Circumstances: TypeAlias = tuple[Aliasing, Hashable, bool]


class _CallFamily:
    """The calls that have one key."""

    __slots__ = ("alias_finder", "frameworks", "latest", "snapshot_framework_settings")

    def __init__(self, op: Op, scanner: ArgumentScanner) -> None:
        descriptions = list(map(describe, scanner.tensors))
        used_frameworks = {description.framework for description in descriptions}
        self.alias_finder = AliasFinder(descriptions, scanner.addresses)  # finds the aliasing of each call
        self.frameworks, self.snapshot_framework_settings = _frameworks_with_settings(op.framework, *used_frameworks)
        # The circumstances and the signature of the family's latest call.
        self.latest: tuple[_Circumstances | None, Signature | None] = (None, None)


_families: SignatureCache[CallKeyFields, _CallFamily] = SignatureCache(4096)
_signatures: SignatureCache[tuple[_CallFamily, _Circumstances], Signature] = SignatureCache(4096)
# The frameworks' settings, as a case stores them. A snapshot is a hashable value that changes whenever those settings
# do, and that is quick to take. The cache's key is the function that takes a snapshot, and the snapshot itself.
_framework_settings: BoundedCache[Hashable, dict[str, dict[str, Any]]] = BoundedCache(64)


def signature_of(key: CallKeyFields, scanner: ArgumentScanner, keeps_private_strings: bool) -> Signature:
    """Return the signature of a call. `scanner` has made its key, and has collected its input tensors.

    Strings inside objects that may be private are left out, unless `keeps_private_strings` is true.
    """
    family = _families.get(key) or _families.put(key, _CallFamily(key[0], scanner))
    circumstances = (
        family.alias_finder.find(scanner.tensors, scanner.addresses),
        family.snapshot_framework_settings(),
        keeps_private_strings,
    )
    latest_circumstances, signature = family.latest
    if signature is None or circumstances != latest_circumstances:  # comparing is quicker than hashing
        signature = _signatures.get((family, circumstances)) or _add_signature(key, family, circumstances)
        family.latest = (circumstances, signature)
    return signature


def _add_signature(key: CallKeyFields, family: _CallFamily, circumstances: _Circumstances) -> Signature:
    aliasing, snapshot, keeps_private_strings = circumstances
    settings_key = (family.snapshot_framework_settings, snapshot)
    state = _framework_settings.get(settings_key)
    if state is None:
        state = _framework_settings.put(settings_key, _read_framework_settings(family.frameworks))
    limit_memory_of_caches(key)
    _families.put(key, family)  # `limit_memory_of_caches` may have emptied this cache
    signature = Signature(
        CallKey(*key), family.alias_finder, aliasing, state, keeps_private_strings, family.snapshot_framework_settings
    )
    return _signatures.put((family, circumstances), signature)


def _read_framework_settings(frameworks: dict[str, Stateful]) -> dict[str, dict[str, Any]]:
    """Return the settings that differ from their defaults, by framework."""
    state = {}
    for name, framework in frameworks.items():
        if settings := framework.state():
            state[name] = settings
    return state


class CallScanner(ArgumentScanner):
    """A scanner that also keeps the hints of one call. `full_key` sets them if the op computes them for each call."""

    __slots__ = ("hints",)

    hints: Hints


def full_key(
    op: Op, args: tuple[Any, ...], kwargs: dict[str, Any], params: Mapping[str, Any] | None, scanner: CallScanner
) -> CallKeyFields:
    """Return a call's key with all six items. `params` are named values that are recorded, but are not arguments."""
    hint_items: Hashable = ()
    if not op.has_plain_arguments:  # The op is a method, has a "context" argument, or computes its hints.
        hints = op.hints
        if callable(hints):
            hints = call_user_function(hints, *args, **kwargs)
            scanner.hints = hints
            # `Arg(rows=...)` may hold a tensor of indices. The key outlives the call, so it must not hold that tensor.
            hint_items = tuple(
                [(name, hint.without_indices() if hint.has_rows else hint) for name, hint in hints.items()]
            )
        args, kwargs = _recorded_arguments(op, hints, args, kwargs)
    param_keys = tuple(zip(params, ArgumentScanner().scan(params.values()), strict=True)) if params else ()
    return (op, scanner.scan(args), tuple(kwargs), scanner.scan(kwargs.values()), hint_items, param_keys)


def _recorded_arguments(
    op: Op, hints: Hints, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """Return the arguments as they are recorded.

    A method's `self` is wrapped, so that it is recorded by its attributes. An argument whose hint has the role
    "context", such as a CUDA stream, is not recorded, so a placeholder takes its place.
    """
    placeholders = {name: ReadyMadeKey(("context", name)) for name, hint in hints.items() if hint.role == "context"}
    if placeholders:
        named_args = (placeholders.get(name, value) for name, value in zip(op.parameters, args, strict=False))
        args = (*named_args, *args[len(op.parameters) :])
        kwargs = {name: placeholders.get(name, value) for name, value in kwargs.items()}
    if args and op.is_called_on(args[0]):
        args = (MethodInstance(args[0]), *args[1:])
    return args, kwargs


@lru_cache(64)
def _frameworks_with_settings(*names: str | None) -> tuple[dict[str, Stateful], Callable[[], Hashable]]:
    """Return the adapters of those named frameworks that have settings, and a function that snapshots them all."""
    frameworks = {}
    for name in sorted(filter(None, names)):
        if framework := adapters.adapter_with_settings(name):
            frameworks[name] = framework
    snapshot_functions = [framework.snapshot for framework in frameworks.values()]
    if not snapshot_functions:
        return frameworks, tuple  # `tuple()` is a constant snapshot, and quicker to call than a Python function.
    if len(snapshot_functions) == 1:
        return frameworks, snapshot_functions[0]
    return frameworks, lambda: tuple(map(operator.call, snapshot_functions))
