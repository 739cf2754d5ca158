"""Printing text, tables and JSON.

The text may come from a stranger's file, so characters that could control the terminal are replaced.
"""

import os
import re
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import msgspec

# Control codes other than tab and newline, and lone surrogates, which cannot be encoded.
_UNPRINTABLE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")


def say(*lines: object) -> None:
    """Print each argument on a line of its own, to stdout."""
    print(printable("\n".join(map(str, lines))))


def printable(text: str) -> str:
    """Return the text with a `?` in place of each character that could control a terminal."""
    return text if text.isprintable() else _UNPRINTABLE.sub("?", text)  # `isprintable` is much quicker.


def complain(message: object) -> None:
    """Print an error or a note to stderr, after the prefix `optrace:`."""
    print(printable(f"optrace: {message}"), file=sys.stderr)


def print_json(rows: Iterable[Any]) -> None:
    """Print one JSON array, with a line for each row. Rows are written as they come."""
    stdout = sys.stdout.buffer
    encode = msgspec.json.Encoder(enc_hook=str).encode
    is_empty = True
    for row in rows:
        separator = b"[\n" if is_empty else b",\n"
        stdout.write(separator + encode(row))
        is_empty = False
    stdout.write(b"[]\n" if is_empty else b"\n]\n")
    stdout.flush()


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Print rows in columns. No cell is cut or wrapped, so that names can be copied.

    A column is aligned to the left if its first row has a string, and otherwise to the right.
    """
    body = list(rows)
    texts = [header, *([_format_cell(cell) for cell in row] for row in body)]
    widths = [max(map(len, column)) for column in zip(*texts, strict=True)]
    first_row = body[0] if body else header
    aligners = [str.ljust if isinstance(cell, str) else str.rjust for cell in first_row]
    for row in texts:
        cells = [align(text, width) for align, text, width in zip(aligners, row, widths, strict=True)]
        say("  ".join(cells).rstrip())


def _format_cell(cell: object) -> str:
    return f"{cell:,}" if isinstance(cell, int) else str(cell)


class ByteCount(float):
    """A number of bytes that prints with three digits and a unit, such as `80.5 kB`."""

    def __str__(self) -> str:
        size = float(self)
        for unit in ("B", "kB", "MB", "GB", "TB"):
            if size < 999.5:  # A larger number would be rounded up to 1000.
                return f"{size:.3g} {unit}"
            size /= 1000
        return f"{size:.3g} PB"


def format_count(number: int, noun: str) -> str:
    """Return the number with its noun: `1 case`, or `1,024 cases`."""
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


@contextmanager
def stdout_to_stderr_if(prints_json: bool) -> Iterator[None]:
    """If `prints_json`, send all that is printed in the block to stderr, so that stdout is left for the JSON.

    The file descriptor itself is redirected, so this also covers C code and worker processes.
    """
    stdout_descriptor = 1
    stderr_descriptor = 2
    original_stdout = os.dup(stdout_descriptor)
    if prints_json:
        os.dup2(stderr_descriptor, stdout_descriptor)
    try:
        yield
    finally:
        sys.stdout.flush()
        os.dup2(original_stdout, stdout_descriptor)
        os.close(original_stdout)


@contextmanager
def progress(items: Iterable[Any], total: int, description: str) -> Iterator[Iterable[Any]]:
    """Return a context that gives an iterable of the items. If stderr is a terminal, looping shows a progress bar."""
    if not sys.stderr.isatty():
        yield items
        return
    from rich.console import Console
    from rich.progress import MofNCompleteColumn, Progress

    columns = (*Progress.get_default_columns(), MofNCompleteColumn())
    with Progress(*columns, console=Console(stderr=True), transient=True, redirect_stdout=False) as bar:
        yield bar.track(items, total, description=description)
