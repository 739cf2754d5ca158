"""Criteria, which say how close an output must be to the expected one.

A metric is a measure of the error between two tensors. Criteria map the names of metrics to their thresholds. With
empty criteria, optrace works out by itself how much error rounding can cause. The metrics whose names start with `diff`
come from the tests of Cambricon's mlu-ops library. docs/criteria.md has the formula of each metric.
"""

import math
from collections.abc import Mapping
from typing import TypeAlias

from optrace.model.errors import UsageError

Criteria: TypeAlias = dict[str, float]

METRICS = (
    "diff1",
    "diff2",
    "diff3",
    "diff3_2",
    "diff4",
    "diff_kl",
    "rms",
    "scaled_max",
    "cosine",
    "ulp",
    "atol",
    "rtol",
    "exact",
)
IMAGINARY_SUFFIX = "_imag"  # a metric with this suffix applies to the imaginary parts of complex numbers


def parse_criteria(given: str | Mapping[str, float] | None) -> Criteria:
    """Return the criteria in a text such as `"diff1=3e-3,diff1_imag=1e-2"` or `"exact"`, or in a mapping."""
    if not given:
        return {}
    if isinstance(given, str):
        entries = (entry.partition("=") for entry in given.split(",") if entry.strip())
        return dict(_parse_criterion(name, threshold) for name, _, threshold in entries)
    return dict(_parse_criterion(name, threshold) for name, threshold in given.items())


def _parse_criterion(name: str, threshold: str | float) -> tuple[str, float]:
    name = name.strip().lower()
    if name.removesuffix(IMAGINARY_SUFFIX) not in METRICS:
        raise UsageError(f"unknown metric {name!r}; the metrics are {', '.join(METRICS)}")
    if name == "exact":
        return name, 0.0
    try:
        number = float(threshold)
    except (TypeError, ValueError):
        number = math.nan
    if not math.isfinite(number):
        raise UsageError(f"{name} needs a finite threshold, as in {name}=3e-3, not {threshold!r}")
    return name, number
