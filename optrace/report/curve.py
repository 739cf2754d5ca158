"""Writing the page of `optrace diff --html`: the error of each pair of tensors as a curve, above the table of pairs.

The page has no script. Each mark of the curve is a link to its row, and shows the row's figures as its tooltip.

A *pair* is a tensor of one recorded run and the corresponding tensor of another run. Its *error* is how much the two
differ.
"""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from optrace.report.assets import read_asset, read_style

_TOP, _BOTTOM = 6.0, 92.0  # the curve's extent, in percent of the chart's height
_HEIGHT_OF_ZERO = 98.0  # A logarithmic axis has no 0, so an error of 0 is drawn below the axis.
_MOST_TICKS = 8
_MOST_MARKS = 600  # A longer curve marks only the pairs that stand out.
_LEAST_GROWTH_TO_HIGHLIGHT = 2
_STATUSES_OF_NEW_DIFFERENCES = ("cause", "inputs", "random", "unexplained")  # A difference begins at such a pair.


class CurveRow(NamedTuple):
    """One pair of tensors."""

    error: float  # relative; it may be infinite
    growth: float  # this error, divided by the error of the tensors from which the pair was computed
    status: str  # as the table shows it, such as "close" or "cause"
    step: int  # the round of the program's main loop, such as a training step
    cells: tuple[str, ...]  # the texts of its row in the table; the first is its name


class _CurveMark(NamedTuple):
    """The place of one pair in the chart, in percent of the chart's width and height."""

    number: int  # the index of its row
    x: float
    y: float
    row: CurveRow


def write_curve(file: Path, rows: list[CurveRow], header: Sequence[str], summary: list[str]) -> None:
    """Write the page. `summary` has the lines that `diff` prints, of which the last is its conclusion."""
    import jinja2  # It is slow to import, and `diff` seldom writes a page.

    exponents = _find_exponents(rows)
    marks = [
        _CurveMark(number, round(100 * (number + 0.5) / len(rows), 3), _find_height(row.error, exponents), row)
        for number, row in enumerate(rows)
    ]
    highlights = _choose_highlights(marks)
    tick_step = math.ceil(len(exponents) / _MOST_TICKS)
    page = jinja2.Template(read_asset("curve.jinja"), autoescape=True, trim_blocks=True).render(
        style=read_style("curve.css"),
        header=header,
        summary="\n".join(summary[:-1]),
        conclusion=summary[-1],
        marks=marks,
        drawn_marks=marks if len(marks) <= _MOST_MARKS else highlights.values(),
        highlights=highlights,
        ticks=[(f"1e{power}", _find_height(10.0**power, exponents)) for power in exponents[::-tick_step]],
        zero_height=_HEIGHT_OF_ZERO,
        step_starts=[mark for mark in marks[1:] if mark.row.step != rows[mark.number - 1].step][:_MOST_MARKS],
    )
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text(page, encoding="utf-8", errors="replace")


def _find_exponents(rows: list[CurveRow]) -> range:
    """Return the powers of ten that the axis spans."""
    logarithms = [math.log10(row.error) for row in rows if 0 < row.error < math.inf] or [-7.0]
    lowest = math.floor(min(logarithms))
    return range(lowest, max(min(math.ceil(max(logarithms)), 300), lowest + 1) + 1)


def _find_height(error: float, exponents: range) -> float:
    if not error:
        return _HEIGHT_OF_ZERO
    share = min((math.log10(error) - exponents[0]) / (exponents[-1] - exponents[0]), 1)
    return round(_BOTTOM - share * (_BOTTOM - _TOP), 2)


def _choose_highlights(marks: list[_CurveMark]) -> dict[str, _CurveMark]:
    """Return, by their captions, the first pair at which a difference begins and the pair whose error grows most."""
    highlights = {}
    first_difference = next((mark for mark in marks if mark.row.status in _STATUSES_OF_NEW_DIFFERENCES), None)
    if first_difference is not None:
        highlights["The runs part at"] = first_difference
    steepest = max(marks, key=lambda mark: mark.row.growth, default=None)
    if steepest is not None and steepest is not first_difference and steepest.row.growth > _LEAST_GROWTH_TO_HIGHLIGHT:
        highlights["The error grows most at"] = steepest
    return highlights
