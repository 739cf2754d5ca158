"""A corpus as one HTML page that works offline.

The cases travel as JSON, and the script puts them on the page as text nodes only, a screenful at a time.
"""

from collections.abc import Iterable
from importlib.resources import files
from pathlib import Path

import jinja2
import msgspec

from optrace.replay.checking.verdict import Verdict
from optrace.report.table import tabulate
from optrace.store.case import Case
from optrace.store.log.calls import Usage


def write_report(file: Path, cases: Iterable[Case], usage: Usage, verdicts: list[Verdict] | None = None) -> None:
    # With no "<" in it, no text can end the element that holds the data.
    data = msgspec.json.encode(tabulate(cases, usage, verdicts)).replace(b"<", rb"\u003c").decode()
    template = jinja2.Template(_asset("page.jinja"), autoescape=True)
    page = template.render(style=_asset("page.css"), script=_asset("page.js"), data=data, judged=verdicts is not None)
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text(page, encoding="utf-8")


def _asset(name: str) -> str:
    return files("optrace.report").joinpath(name).read_text(encoding="utf-8")
