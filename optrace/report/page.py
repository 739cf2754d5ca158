"""Writing cases, and perhaps their verdicts, as one HTML page that works offline.

The page has its rows as JSON, and its script draws them. The script makes only text nodes of what a case or a kernel
says, so that none of it is read as markup.
"""

import shlex
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Literal, TypeAlias

import jinja2
import msgspec

from optrace.model.dtypes import DTYPES
from optrace.model.scope.modules import BACKWARD_MARK
from optrace.report.assets import read_asset, read_style
from optrace.report.call_places import CallPlaces
from optrace.report.rows import PageRow, pack_rows, replace_invalid_characters

PageCommand: TypeAlias = Literal["report", "replay", "stress", "bench"]

_SCRIPTS = ("helpers", "rows", "filters", "table", "pictures", "detail", "main")  # Each needs the earlier ones.


def write_page(
    file: Path,
    command: PageCommand,
    rows: Iterable[PageRow],
    places: CallPlaces,
    *,
    options: Sequence[str] = (),
    gaps: Iterable[str] = (),
    notes: Iterable[str] = (),
) -> None:
    """Write the page of a command that was run with these options.

    `places` says in which modules (layers of the model) and steps (rounds of the main loop) the recorded program called
    each case. `gaps` are sentences about calls that were not recorded. `notes` are sentences about how much the
    verdicts prove.
    """
    data = pack_rows(rows, places) | {
        "command": command,
        "gaps": list(map(replace_invalid_characters, gaps)),
        "notes": list(map(replace_invalid_characters, notes)),
        "dtypes": list(DTYPES),
        # A module's path, such as `layers.3.attn`, ends with this text if the module's backward pass made the call.
        "backwardMark": BACKWARD_MARK,
    }
    page = jinja2.Template(read_asset("page.jinja"), autoescape=True).render(
        command=command,
        options=replace_invalid_characters(shlex.join(options)),
        style=read_style("page.css"),
        script="\n".join(read_asset(f"scripts/{name}.js") for name in _SCRIPTS),
        data=_encode_for_script(data),
    )
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text(page, encoding="utf-8")


def _encode_for_script(data: object) -> str:
    """Return the data as JSON with each "<" escaped, so that no text in it can end its `<script>` element."""
    return msgspec.json.encode(data).replace(b"<", rb"\u003c").decode()
