"""Fingerprints: the few numbers that `--stats` logs in place of a tensor's values.

A *projection* is a sum of all the values, each times a fixed random weight. The weight depends only on the value's
place in row-major order. So projections are the same in every framework, on every device, for every dtype and strides,
and after a reshape. The distance between two tensors' projections estimates the distance between the tensors.

A *mask value* is a hugely negative number that a program fills in, as for attention, so that softmax ignores a place.
"""

import math
import struct
from typing import Annotated

import msgspec

PROJECTION_COUNT = 8  # With this many, an estimated distance is within a factor of 2 of the true one 98 times in 100.

_FLOAT32_PROJECTIONS = struct.Struct(f"<{PROJECTION_COUNT}f")
_FLOAT64_PROJECTIONS = struct.Struct(f"<{PROJECTION_COUNT}d")
_PackedProjections = Annotated[
    bytes, msgspec.Meta(min_length=_FLOAT32_PROJECTIONS.size, max_length=_FLOAT64_PROJECTIONS.size)
]


def pack_projections(projections: list[float], is_float32: bool) -> bytes:
    """Return the projections as the bytes that `ValueFingerprint.projections` holds."""
    return (_FLOAT32_PROJECTIONS if is_float32 else _FLOAT64_PROJECTIONS).pack(*projections)


class ValueFingerprint(msgspec.Struct, frozen=True, omit_defaults=True, gc=False):
    """What a log keeps of one tensor's values. A complex value counts as two real ones."""

    # `min`, `max`, `mean` and `norm` describe only the finite values. They are 0 if no value is finite.
    min: float
    max: float
    mean: float
    norm: float  # the square root of the sum of squares
    hash: str  # changes with any bit of any value, and with the order of the values
    projections: _PackedProjections  # little-endian float32 or float64; they leave out NaN, Inf and mask values
    nan: int = 0  # how many values are NaN
    plus_inf: int = 0
    minus_inf: int = 0
    masked: int = 0  # how many mask values there are
    unmasked_norm: float = 0.0  # the norm without the mask values; it is set only if there are some
    # A hash of the gaps, which are the places that the projections leave out. It does not tell -Inf from a mask value.
    # It is empty if there are no gaps.
    gaps_hash: str = ""

    @property
    def inf(self) -> int:
        return self.plus_inf + self.minus_inf

    @property
    def projected_norm(self) -> float:
        """The norm of the values that the projections include."""
        return self.unmasked_norm if self.masked else self.norm

    def read_projections(self) -> tuple[float, ...]:
        is_float64 = len(self.projections) == _FLOAT64_PROJECTIONS.size
        return (_FLOAT64_PROJECTIONS if is_float64 else _FLOAT32_PROJECTIONS).unpack_from(self.projections)

    def distance_to(self, other: "ValueFingerprint") -> float:
        """Return an estimate of the norm of the difference between two tensors that have equally many values.

        It is infinite if they have NaN, Inf or mask values in different places. Unless both tensors are float64,
        the rounding of the projections adds up to about 1e-6 of the tensors' norm.
        """
        if self.hash == other.hash:
            return 0.0
        if self.gaps_hash != other.gaps_hash:
            return math.inf
        estimate = math.dist(self.read_projections(), other.read_projections()) / math.sqrt(PROJECTION_COUNT)
        # The true distance is never less than the difference of the norms, nor more than their sum.
        least = abs(self.projected_norm - other.projected_norm)
        return min(max(least, estimate), self.projected_norm + other.projected_norm)

    def json_fields(self) -> dict[str, object]:
        """Return the fields that a command shows under `--json`."""
        fields = {name: getattr(self, name) for name in ("min", "max", "mean", "norm", "nan", "inf", "hash")}
        return fields | {"projections": list(self.read_projections())}

    def __str__(self) -> str:
        numbers = f"min {self.min:.6g} max {self.max:.6g} mean {self.mean:.6g} norm {self.norm:.6g}"
        return f"{numbers} nan {self.nan} inf {self.inf} hash {self.hash}"


class CallFingerprints(msgspec.Struct, omit_defaults=True, gc=False):
    """The fingerprints of one call's tensors, by their names. The call's last log line has them under "stats"."""

    # The results, and the inputs that the call wrote. A number among the results has its path as its name, such as
    # `result[1]`. None stands for a tensor that could not be read.
    outputs: dict[str, ValueFingerprint | None]
    inputs: dict[str, ValueFingerprint] = {}  # some of the inputs, as they were before the call
    random: bool = False  # whether the op draws random numbers

    def json_fields(self) -> dict[str, object]:
        """Return the fields that a command shows under `--json`: the fingerprints of the outputs, by name."""
        return {name: None if output is None else output.json_fields() for name, output in self.outputs.items()}

    def __str__(self) -> str:
        """Return the fingerprints of the outputs as one line of text."""
        return "  ".join(f"{name}: {output or 'could not be read'}" for name, output in self.outputs.items())


_decode = msgspec.json.Decoder(CallFingerprints).decode


def is_finite_and_unmasked(stats: bytes) -> bool:
    """Return True if a call has outputs, all were read, and none of its fingerprints shows NaN, Inf or a mask value.

    `stats` is a `CallFingerprints` as JSON. Searching that text is many times quicker than decoding it.
    """
    return stats.startswith(b'{"outputs":{"') and b'"gaps_hash"' not in stats and b"null" not in stats


def decode_fingerprints(stats: msgspec.Raw | bytes) -> CallFingerprints | None:
    """Decode a `CallFingerprints` from its JSON. Return None if the text is empty or damaged."""
    if not stats:
        return None
    try:
        return _decode(stats)
    except (msgspec.DecodeError, UnicodeDecodeError):
        return None
