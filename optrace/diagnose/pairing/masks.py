"""Recognising masks and constants, and reading masks that two runs write in different forms.

A *mask* says which places count, as in attention. A *flag mask* has true or 1 for some places, and false or 0 for the
others. An *additive mask* has 0 for the places that count, and -Inf or a hugely negative number for the others.
"""

from typing import Literal, TypeAlias

import numpy as np

from optrace.metrics.default.scale import MASK_MAGNITUDE
from optrace.model.elements import Array

# Whether a true flag marks a place that counts, or a place that is masked. Programs use both conventions.
FlagMeaning: TypeAlias = Literal["counts", "is masked"]

_SAMPLED_VALUES = 64


def has_at_most_two_values(values: Array) -> bool:
    """Return whether a flat array has at most two values, as a constant or a mask has. A sample is checked first."""
    if np.iscomplexobj(values):
        return False
    sample = values[:: max(values.size // _SAMPLED_VALUES, 1)]
    return all(len(np.unique(part.astype(np.float64))) <= 2 for part in (sample, values))


def has_one_value(values: Array) -> bool:
    return bool((values == values.flat[0]).all())


def is_flag_mask(values: Array) -> bool:
    return bool(((values == 0) | (values == 1)).all())


def is_additive_mask(values: Array) -> bool:
    """Return whether the values are an additive mask. A float array of only zeros counts as one that masks nothing."""
    has_float_dtype = values.dtype.kind not in "biu"
    return has_float_dtype and bool(((values == 0) | (values.astype(np.float64) < -MASK_MAGNITUDE)).all())


def to_flags(mask: Array, meaning: FlagMeaning) -> Array:
    """Return a mask as a flag mask in float32. An additive mask's flags get this `meaning`. Flags stay as they are."""
    if not is_additive_mask(mask):
        return mask.astype(np.float32)
    flags: Array = mask == 0 if meaning == "counts" else mask != 0
    return flags.astype(np.float32)
