"""The two kinds of op that follow a model's structure: layers and taps.

A *layer* is a part of a model, such as an `nn.Module`, whose whole call is recorded as one op. A *tap* is an op that
computes nothing: it only records one value, and returns it. A `Record` is the content of a case file, and its `meta`
has free-form notes.

This module loads while capture is off, so it imports only the standard library.
"""

from __future__ import annotations

import threading
from functools import lru_cache
from typing import TYPE_CHECKING, Any, Literal, TypeAlias, TypeVar

from optrace.model.op import Arg, Op

if TYPE_CHECKING:
    from optrace.model.record import Record

T = TypeVar("T")

# What a tap records. "tap" is a value given to `optrace.tap`. "gradient" is the gradient that comes back to a layer's
# output. "hooks" is a layer's result after the program's forward hooks have replaced it.
TapKind: TypeAlias = Literal["tap", "gradient", "hooks"]

_KIND_KEY = "recorded_as"  # the entry of a case's `meta` that says "layer", or the kind of tap
# The name that a case gives to the tap's one argument.
_PARAMETER_BY_TAP_KIND = {"tap": "tapped", "gradient": "gradient", "hooks": "hooked"}


class LatestLayerCall(threading.local):
    """What a layer's latest call in this thread has done. The code that runs and records the layer sets it."""

    has_drawn_random_numbers = False


class LayerOp(Op):
    """The op of a layer's class. Its first argument is the layer, and the ops that it calls are recorded too."""

    def __init__(self, name: str, forward: Op, random: bool) -> None:
        """`forward` describes the method that the layer runs. With `random`, the results of calls are not compared."""
        self.latest_call = LatestLayerCall()
        parameters = ("self", *forward.parameters[1:])
        meta = {_KIND_KEY: "layer"}
        # `real_integers` says that replay must not generate the layer's integer inputs, which are often indices.
        super().__init__(
            name, forward.source, parameters, forward.defaults, meta=meta, random=random, real_integers=True
        )


class TapOp(Op):
    """The op of a tap, whose function is `return_unchanged`. It is recorded inside other ops too."""

    def __init__(self, name: str, kind: TapKind) -> None:
        parameter = _PARAMETER_BY_TAP_KIND[kind]
        hints = {parameter: Arg(real=True)}  # This says that replay must never generate the value.
        # With `declares_writes`, and no hint that declares a write, the op is known to change none of its inputs.
        super().__init__(name, "optrace:tap", (parameter,), hints=hints, meta={_KIND_KEY: kind}, declares_writes=True)


@lru_cache(16384)
def tap_named(name: str) -> TapOp:
    """Return the op for `optrace.tap` with this name. It is cached, because optrace's other caches are keyed by op."""
    return TapOp(name, "tap")


def return_unchanged(value: T) -> T:
    return value


def has_turned_out_random(op: Op) -> bool:
    """Return whether the op is a layer, and the call of it that this thread has just made drew random numbers."""
    return type(op) is LayerOp and op.latest_call.has_drawn_random_numbers


def layer_or_tap_kind(record: Record) -> Any:
    """Return "layer" for the case of a layer, the `TapKind` for that of a tap, and None for any other case."""
    return record.meta.get(_KIND_KEY)


def is_layer_case(record: Record) -> bool:
    """Return whether a case is that of a layer's call."""
    return bool(layer_or_tap_kind(record) == "layer")


def is_tap(record: Record) -> bool:
    """Return whether a case is that of a tap, and so has no computation to replay."""
    return layer_or_tap_kind(record) in ("tap", "gradient", "hooks")


def is_tap_or_only_inside_layers(op: Op, parent: Any) -> bool:
    """Return whether the op is a tap, or all the ops that are running around its call are layers.

    Such a call is recorded by default. Other calls inside an op are recorded only if the user asks for them.

    `parent` is the enclosing call's entry on the stack of running ops, or None. It has that call's `op`, and its own
    `parent`.
    """
    if isinstance(op, TapOp):
        return True
    while parent is not None and isinstance(parent.op, LayerOp):
        parent = parent.parent
    return parent is None
