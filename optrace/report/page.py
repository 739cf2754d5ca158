"""Writing cases, and perhaps their verdicts, as one HTML page that works offline.

The page has the cases as JSON, and its script draws them. The script makes only text nodes of what a case says, so that
nothing in a case is read as markup.
"""

from collections.abc import Iterable
from importlib.resources import files
from pathlib import Path

import jinja2
import msgspec

from optrace.replay.checking.verdict import Verdict
from optrace.report.table import build_page_data
from optrace.store.case import Case
from optrace.store.log.case_usage import CaseUsage


def write_report(file: Path, cases: Iterable[Case], usage: CaseUsage, verdicts: list[Verdict] | None = None) -> None:
    """Write the page. If `verdicts` are given, it shows only the cases that have one.

    `usage` says how often, and from where, the recorded program called each case.
    """
    data = _encode_for_script(build_page_data(cases, usage, verdicts))
    page = jinja2.Template(_read_asset("page.jinja"), autoescape=True).render(
        style=_read_asset("page.css"),
        script=_read_asset("page.js"),
        data=data,
        has_verdicts=verdicts is not None,
    )
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text(page, encoding="utf-8")


def _encode_for_script(data: object) -> str:
    """Return the data as JSON with each "<" escaped, so that no text in it can end its `<script>` element."""
    return msgspec.json.encode(data).replace(b"<", rb"\u003c").decode()


def _read_asset(name: str) -> str:
    return files("optrace.report").joinpath(name).read_text(encoding="utf-8")
