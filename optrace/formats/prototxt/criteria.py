"""Reading and writing the criteria of a prototxt, which is a test case of the mlu-ops library.

*Criteria* map each error metric, such as `diff1`, to its threshold. The constant `IMAGINARY_SUFFIX` is the suffix
"_imag". It ends the name of a metric or of a field whose threshold is for the imaginary parts of complex values.

A file lists its metrics once, and pairs them by position with a list of thresholds. Thresholds may be in three
places. The first place that has thresholds is used:

1. `error_threshold` in the `test_param` block, for all outputs.
2. `evaluation_threshold` at the top level, for all outputs.
3. `evaluation_threshold` in an output's `thresholds` block, for that output.

A `TextBlock` is a parsed `name { fields }`, and `root` is the whole file. `child` and `children` give the blocks in it.
`value` and `values` give its other fields, each converted by the function that is passed.
"""

import math
import sys
from collections.abc import Callable, Sequence

from optrace.formats.prototxt import schema
from optrace.formats.prototxt.literals import parse_float, parse_integer
from optrace.formats.prototxt.syntax import TextBlock
from optrace.model.criteria import IMAGINARY_SUFFIX, Criteria
from optrace.model.dtypes import DTYPES
from optrace.model.errors import UsageError
from optrace.model.record import Tensor

_METRICS = ("diff1", "diff2", "diff3", "diff3_2", "diff4", "diff_kl")
_OLD_METRIC_NAMES = {"mape": "diff1", "maxape": "diff3"}
_USUAL_THRESHOLD = 3e-3  # what mlu-ops' own cases use for DIFF1 and DIFF2


class CriteriaReader:
    """Reads the criteria of one file. `common` has the criteria that all outputs share, and may be empty."""

    def __init__(self, root: TextBlock, has_complex_output: bool) -> None:
        self._has_complex_output = has_complex_output
        test_param = root.child("test_param")
        test_metrics = test_param.values("error_func", _parse_metric)
        top_level_metrics = root.values("evaluation_criterion", _parse_metric)
        # `test_param` and the top level may each have a list of metrics. If one has no list, it uses the other's list.
        self._metrics = top_level_metrics or test_metrics
        self.common = self._read_criteria(test_metrics or top_level_metrics, test_param, "error_threshold")
        if not self.common:
            self.common = self._read_criteria(self._metrics, root, "evaluation_threshold")
        if self._lacks_thresholds(root):
            block_with_metrics = root if top_level_metrics else test_param
            raise block_with_metrics.error("the criteria have no thresholds", "evaluation_criterion")

    def _lacks_thresholds(self, root: TextBlock) -> bool:
        """Return whether the file names metrics and has outputs to judge, but gives no threshold anywhere."""
        judged_outputs = [output for output in root.children("output") if is_judged(output)]
        if self.common or not self._metrics or not judged_outputs:
            return False
        return not any(self.for_output(output) for output in judged_outputs)

    def for_output(self, output: TextBlock) -> Criteria | None:
        """Return this output's own criteria. Return None if it has none, or if `common` overrides them."""
        thresholds = output.child("thresholds")
        thresholds.reject_unknown_fields(schema.THRESHOLD_FIELDS)
        if self.common:
            return None
        return self._read_criteria(self._metrics, thresholds, "evaluation_threshold") or None

    def _read_criteria(self, metrics: list[str], block: TextBlock, field: str) -> Criteria:
        """Pair the metrics with the thresholds in `field`. If an output is complex, add those for imaginary parts."""
        real = _pair_with_thresholds(metrics, block, field)
        imaginary: Criteria = {}
        if real and self._has_complex_output:
            imaginary = _pair_with_thresholds(metrics, block, field + IMAGINARY_SUFFIX)
        criteria: Criteria = {}
        for metric in metrics:
            if metric in real:
                criteria[metric] = real[metric]
            if metric in imaginary:
                criteria[metric + IMAGINARY_SUFFIX] = imaginary[metric]
        return criteria


def is_judged(output: TextBlock) -> bool:
    """Return whether an output's values are compared at all."""
    return output.value("threshold_use", parse_integer, 1) != 0


def _pair_with_thresholds(metrics: list[str], block: TextBlock, field: str) -> Criteria:
    """Return each metric's threshold from `field`, or nothing if the field is absent."""
    thresholds = block.values(field, _parse_threshold)
    if not thresholds:
        return {}
    if len(thresholds) != len(metrics):
        raise block.error(f"{len(metrics)} criteria have {len(thresholds)} of {field}", field)
    criteria: Criteria = {}
    for metric, threshold in zip(metrics, thresholds, strict=True):
        if metric not in criteria or _strictness(threshold) >= _strictness(criteria[metric]):
            criteria[metric] = threshold  # a metric that is named twice keeps its stricter threshold
    return criteria


def _strictness(threshold: float) -> tuple[bool, float]:
    """Return a sort key that is larger for a stricter threshold.

    A negative threshold counts as the least strict, because it turns some metrics off.
    """
    return threshold >= 0, -threshold


def _parse_metric(literal: str) -> str:
    name = schema.parse_criterion(literal).lower()
    name = _OLD_METRIC_NAMES.get(name, name)
    if name not in _METRICS:
        raise UsageError(f"{literal} has no formula; use one of {', '.join(_METRICS).upper()}")
    return name


def _parse_threshold(literal: str) -> float:
    """Parse a threshold. An infinite one becomes the largest float, since JSON has no infinity."""
    threshold = parse_float(literal)
    if math.isnan(threshold):
        raise UsageError("a threshold cannot be NaN")
    return math.copysign(min(abs(threshold), sys.float_info.max), threshold)


def nearest_writable_criteria(criteria: Criteria, output: Tensor, add_note: Callable[[str], None]) -> Criteria:
    """Return the criteria most like `criteria` that a prototxt can express. `add_note` is told what is lost."""
    kept = {name: threshold for name, threshold in criteria.items() if name.removesuffix(IMAGINARY_SUFFIX) in _METRICS}
    if "exact" in criteria:  # The values must be equal.
        kept["diff3_2"] = 0.0  # This metric is the largest absolute difference.
        kept.pop("diff3_2" + IMAGINARY_SUFFIX, None)
    lost = [name for name in criteria if name not in kept and name != "exact"]
    if lost:
        add_note(f"the format has no metric {', '.join(lost)}")
    has_metric_for_real_parts = any(not name.endswith(IMAGINARY_SUFFIX) for name in kept)
    if has_metric_for_real_parts:
        return kept
    if not DTYPES[output.dtype].is_float_or_complex:
        return {"diff1": 0.0, "diff2": 0.0}
    add_note(
        f"the format has no default criterion: DIFF1 and DIFF2 at {_USUAL_THRESHOLD} stand in, "
        "and miss a few wrong elements"
    )
    return {"diff1": _USUAL_THRESHOLD, "diff2": _USUAL_THRESHOLD} | kept


def distinct_metrics(all_criteria: Sequence[Criteria]) -> list[str]:
    """Return each metric that any of these criteria use, once, in the order of first use."""
    metrics = (name.removesuffix(IMAGINARY_SUFFIX) for criteria in all_criteria for name in criteria)
    return list(dict.fromkeys(metrics))


def threshold_lines(field: str, metrics: list[str], criteria: Criteria) -> list[str]:
    """Return a line with the threshold of each metric, such as `error_threshold: 0.003`.

    If `criteria` has a threshold for imaginary parts, a second line for each metric gives that threshold.

    All outputs share one list of metrics. So a metric that `criteria` lacks gets a threshold that always passes.
    """
    real = {metric: criteria.get(metric, _always_passing_threshold(metric)) for metric in metrics}
    lines = [f"{field}: {real[metric]!r}" for metric in metrics]
    if any(name.endswith(IMAGINARY_SUFFIX) for name in criteria):
        lines += [
            f"{field}{IMAGINARY_SUFFIX}: {criteria.get(metric + IMAGINARY_SUFFIX, real[metric])!r}"
            for metric in metrics
        ]
    return lines


def _always_passing_threshold(metric: str) -> float:
    """Return a threshold that no output can fail. A negative threshold turns `diff4` and `diff_kl` off."""
    return -1.0 if metric in ("diff4", "diff_kl") else sys.float_info.max
