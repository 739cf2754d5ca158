"""The `GEN_CASE*` variables, read into one value."""

import os
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from optrace.model.errors import UsageError
from optrace.model.mask import Mask

MODES = "0 (off), 1 (cases without values), 2 (cases with values) or 3 (log lines only)"


@dataclass(frozen=True)
class Settings:
    mode: int = 0
    dir: str = "."
    ops: str = ""
    internal: bool = False
    data: int | None = None
    data_file: bool = False
    data_output: int | None = None
    limit: int | None = None
    max_bytes: int | None = None
    sync: bool = False
    log: str | None = None

    @classmethod
    def read(cls, environ: Mapping[str, str], **given: Any) -> "Settings":
        """The settings that are `given`, and the rest from the variables. An empty variable is unset."""
        for field, (variable, parse, valid) in _VARIABLES.items():
            if field not in given and (text := environ.get(variable, "").strip()):
                try:
                    given[field] = parse(text)
                except (ValueError, KeyError):
                    raise UsageError(f"{variable}={text!r} is not valid: use {valid}") from None
        return cls(**given | {"dir": os.path.abspath(given.get("dir", "."))})

    @property
    def folder(self) -> str:
        return os.path.join(self.dir, "gen_case")


def checked_mode(mode: object) -> int:
    if isinstance(mode, bool) or mode not in (0, 1, 2, 3):
        raise UsageError(f"mode {mode!r} is not valid: use {MODES}")
    return (0, 1, 2, 3).index(mode)


def checked_mask(ops: str) -> str:
    Mask(ops)
    return ops


def absolute(path: str | os.PathLike[str]) -> str:
    return os.path.abspath(os.path.expanduser(path))


def _below(limit: int) -> Callable[[str], int]:
    return lambda text: range(limit).index(int(text))


def _flag(text: str) -> bool:
    return ("0", "1", "off", "on", "false", "true", "no", "yes").index(text.lower()) % 2 == 1


def _size(text: str) -> int:
    """`2G` and `2GiB` count in powers of 1024, `2GB` in powers of 1000, as coreutils does."""
    match = re.fullmatch(r"([\d_.]+(?:e\d\d?)?) *([kmgt]?)(i?b?)", text.lower())
    if not match:
        raise ValueError(text)
    number, prefix, suffix = match.groups()
    base: int = 1000 if suffix == "b" else 1024
    return int(float(number) * base ** " kmgt".index(prefix or " "))


_FLAG = (_flag, "1 or 0, on or off, true or false")
_VARIABLES: dict[str, tuple[str, Callable[[str], Any], str]] = {
    "mode": ("GEN_CASE", _below(4), MODES),
    "dir": ("GEN_CASE_DIR", absolute, "a folder"),
    "ops": ("GEN_CASE_OP_NAME", checked_mask, "names with ';' between them, as in 'conv;+abs;-aten.*'"),
    "internal": ("GEN_CASE_DUMP_INTERNAL", *_FLAG),
    "data": ("GEN_CASE_DUMP_DATA", _below(3), "0 (only inputs marked real), 1 (numbers) or 2 (hex)"),
    "data_file": ("GEN_CASE_DUMP_DATA_FILE", *_FLAG),
    "data_output": ("GEN_CASE_DUMP_DATA_OUTPUT", _below(3), "0 (no output values), 1 (numbers) or 2 (hex)"),
    "limit": ("GEN_CASE_LIMIT", _below(2**62), "a number of cases, such as 3"),
    "max_bytes": ("GEN_CASE_MAX_BYTES", _size, "a size, such as 500MB or 2G"),
    "sync": ("GEN_CASE_SYNC", *_FLAG),
    "log": ("GEN_CASE_LOG", absolute, "a file's path"),
}
