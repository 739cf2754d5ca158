"""Printing. Text from a case is a stranger's, so it never reaches the terminal as markup or control codes."""

import os
import re
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import msgspec

_CONTROL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")


def say(*lines: object) -> None:
    print(_CONTROL.sub("?", "\n".join(map(str, lines))))


def complain(message: object) -> None:
    print(_CONTROL.sub("?", f"optrace: {message}"), file=sys.stderr)


def print_json(rows: Iterable[Any]) -> None:
    """One array, a row a line, streamed."""
    out, encode, opening = sys.stdout.buffer, msgspec.json.Encoder(enc_hook=str).encode, b"["
    for row in rows:
        out.write(b"%b\n%b" % (opening, encode(row)))
        opening = b","
    out.write(b"[]\n" if opening == b"[" else b"\n]\n")
    out.flush()


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Never cut or wrapped, so that names can be copied. Text goes left, and all else right."""
    body = list(rows)
    cells = [header, *([f"{cell:,}" if isinstance(cell, int) else str(cell) for cell in row] for row in body)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    aligns = [str.ljust if isinstance(cell, str) else str.rjust for cell in (body[0] if body else header)]
    for row in cells:
        say("  ".join(align(cell, width) for align, cell, width in zip(aligns, row, widths, strict=True)).rstrip())


class Bytes(float):
    def __str__(self) -> str:
        size, units = float(self), iter(("B", "kB", "MB", "GB", "TB", "PB"))
        while size >= 999.5:
            size, _ = size / 1000, next(units)
        return f"{size:.3g} {next(units)}"


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


@contextmanager
def stdout_reserved(reserved: bool) -> Iterator[None]:
    """Sends whatever kernels print to stderr, from C and from workers too, to keep stdout for the JSON."""
    original = os.dup(1)
    if reserved:
        os.dup2(2, 1)
    try:
        yield
    finally:
        sys.stdout.flush()
        os.dup2(original, 1)
        os.close(original)


@contextmanager
def progress(items: Iterable[Any], total: int, description: str) -> Iterator[Iterable[Any]]:
    """The items, behind a progress bar if someone is watching."""
    if not sys.stderr.isatty():
        yield items
        return
    from rich.console import Console
    from rich.progress import MofNCompleteColumn, Progress

    columns = (*Progress.get_default_columns(), MofNCompleteColumn())
    with Progress(*columns, console=Console(stderr=True), transient=True, redirect_stdout=False) as bar:
        yield bar.track(items, total, description=description)
