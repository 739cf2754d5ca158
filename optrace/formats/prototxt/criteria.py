"""Criteria and thresholds, which are paired by position, and may stand in three places."""

import math
import sys
from collections.abc import Callable, Sequence

from optrace.formats.prototxt import schema, syntax
from optrace.formats.prototxt.syntax import Message
from optrace.model.criteria import IMAGINARY, Criteria
from optrace.model.dtypes import DTYPES
from optrace.model.errors import UsageError
from optrace.model.record import Tensor

_METRICS = ("diff1", "diff2", "diff3", "diff3_2", "diff4", "diff_kl")
_OLD_NAMES = {"mape": "diff1", "maxape": "diff3"}
_CONVENTION = 3e-3


class Thresholds:
    """Those of `test_param` win over the case's own, and both over each output's."""

    def __init__(self, node: Message, is_complex: bool) -> None:
        test, self._is_complex = node.block("test_param"), is_complex
        of_test, of_node = test.all("error_func", _metric), node.all("evaluation_criterion", _metric)
        self._metrics = of_node or of_test
        self.common = self._paired(of_test or of_node, test, "error_threshold")
        self.common = self.common or self._paired(self._metrics, node, "evaluation_threshold")
        judged = [output for output in node.blocks("output") if output.one("threshold_use", syntax.integer, 1)]
        if self._metrics and judged and not self.common and not any(map(self.of_output, judged)):
            raise (node if of_node else test).error("the criteria have no thresholds", "evaluation_criterion")

    def of_output(self, output: Message) -> Criteria | None:
        block = output.block("thresholds")
        block.allow(schema.THRESHOLD_FIELDS)
        return None if self.common else self._paired(self._metrics, block, "evaluation_threshold") or None

    def _paired(self, metrics: list[str], block: Message, field: str) -> Criteria:
        criteria: Criteria = {}
        for suffix in ("", IMAGINARY) if self._is_complex and field in block else ("",):
            limits = block.all(field + suffix, _threshold)
            if limits and len(limits) != len(metrics):
                raise block.error(f"{len(metrics)} criteria have {len(limits)} of {field + suffix}", field + suffix)
            # Of a metric that is named twice, the strictest comes last. A negative threshold turns some off.
            for limit, metric in sorted(zip(limits, metrics, strict=False), key=lambda p: (p[0] >= 0, -p[0])):
                criteria[metric + suffix] = limit
        return {name: criteria[name] for m in metrics for name in (m, m + IMAGINARY) if name in criteria}


def _metric(word: str) -> str:
    name = schema.criterion(word).lower()
    if name not in (*_METRICS, *_OLD_NAMES):
        raise UsageError(f"{word} has no formula; use one of {', '.join(_METRICS).upper()}")
    return _OLD_NAMES.get(name, name)


def _threshold(word: str) -> float:
    if math.isnan(limit := syntax.real(word)):
        raise UsageError("a threshold cannot be NaN")
    return math.copysign(min(abs(limit), sys.float_info.max), limit)


def expressible(criteria: Criteria, output: Tensor, note: Callable[[str], None]) -> Criteria:
    """The nearest that the format has to an output's criteria."""
    kept = {name: limit for name, limit in criteria.items() if name.removesuffix(IMAGINARY) in _METRICS}
    if "exact" in criteria:
        kept = {name: limit for name, limit in kept.items() if name != "diff3_2_imag"} | {"diff3_2": 0.0}
    if lost := [name for name in criteria if name not in (*kept, "exact")]:
        note(f"the format has no metric {', '.join(lost)}")
    if any(not name.endswith(IMAGINARY) for name in kept):
        return kept
    if not DTYPES[output.dtype].inexact:
        return {"diff1": 0.0, "diff2": 0.0}
    note(
        f"the format has no default criterion: DIFF1 and DIFF2 at {_CONVENTION} stand in, and miss a few wrong elements"
    )
    return {"diff1": _CONVENTION, "diff2": _CONVENTION} | kept


def metrics_of(all_criteria: Sequence[Criteria]) -> list[str]:
    return list(dict.fromkeys(name.removesuffix(IMAGINARY) for criteria in all_criteria for name in criteria))


def write_thresholds(field: str, metrics: list[str], criteria: Criteria) -> list[str]:
    """Outputs share one list of metrics, so one that does not use a metric gets a threshold that always passes."""
    real = [criteria.get(name, -1.0 if name in ("diff4", "diff_kl") else sys.float_info.max) for name in metrics]
    lines = [f"{field}: {limit!r}" for limit in real]
    if any(name.endswith(IMAGINARY) for name in criteria):
        imaginary = (criteria.get(name + IMAGINARY, limit) for name, limit in zip(metrics, real, strict=True))
        lines += [f"{field}{IMAGINARY}: {limit!r}" for limit in imaginary]
    return lines
