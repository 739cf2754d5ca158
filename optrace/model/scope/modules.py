"""A choice of a model's modules, as in `--modules 'layers.3;-layers.3.attn;layers.*.mlp'`.

A module is a layer of a model, such as PyTorch's `nn.Module`. Its path is its dotted name in the outermost module.
An entry of the choice matches whole dotted parts anywhere in a path, so it also matches the modules below. The
wildcards `*` and `?` stay within one part. An entry with a `-` leaves its modules out. If every entry has a `-`,
all other modules are chosen.
"""

import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple, TypeAlias

from optrace.model.errors import UsageError, did_you_mean

ModulesLike: TypeAlias = str | Iterable[str] | None

BACKWARD_MARK = "(backward)"  # A logged module's path ends with this, for a call that is part of a backward pass.

_SEPARATOR = re.compile(r"[;,\r\n]")
_INDEX = re.compile(r"\[([0-9*?]+)\]")  # `layers[3]`, as Python code spells `layers.3`


class ModuleEntry(NamedTuple):
    """One name or pattern in a choice of modules."""

    is_subtracted: bool
    name: str

    def matches(self, path: str) -> bool:
        pattern = re.escape(self.name).replace(r"\*", "[^.]*").replace(r"\?", "[^.]")
        return bool(path) and re.search(rf"\.{pattern}\.", f".{path}.") is not None

    def __str__(self) -> str:
        return f"-{self.name}" if self.is_subtracted else self.name


class ModuleChoice:
    """A parsed choice of modules. `module in choice` tells whether the calls in that module are chosen."""

    def __init__(self, modules: ModulesLike = None) -> None:
        """Parse a text with `;` between its entries, or a list of texts. A choice with no entries chooses all calls."""
        texts = [entry.strip() for entry in _SEPARATOR.split(_join_entries(modules))]
        self.entries = list(dict.fromkeys(_parse_entry(text) for text in texts if text))
        self._is_chosen_by_module: dict[str, bool] = {}

    def __bool__(self) -> bool:
        """Return whether the choice has any entry."""
        return bool(self.entries)

    def __contains__(self, module: str) -> bool:
        """Return whether the module with this path is chosen.

        The path may end with `BACKWARD_MARK`. It is empty for a call that was made outside all modules.
        """
        if module not in self._is_chosen_by_module:
            self._is_chosen_by_module[module] = self._is_chosen(forward_path(module))
        return self._is_chosen_by_module[module]

    def _is_chosen(self, path: str) -> bool:
        if any(entry.matches(path) for entry in self.entries if entry.is_subtracted):
            return False
        added = [entry for entry in self.entries if not entry.is_subtracted]
        return not added or any(entry.matches(path) for entry in added)

    def __str__(self) -> str:
        return ";".join(map(str, self.entries))

    def unmatched(self, modules: Iterable[str]) -> list[ModuleEntry]:
        """Return the entries that match none of these modules."""
        paths = set(map(forward_path, modules))
        return [entry for entry in self.entries if not any(map(entry.matches, paths))]


def forward_path(module: str) -> str:
    """Return a module's path without the mark of a backward pass."""
    return module.removesuffix(BACKWARD_MARK).rstrip()


def suggest_modules(entry: ModuleEntry, modules: Iterable[str]) -> str:
    """Return a hint for the end of an error message, with the parts of these modules' paths that resemble the entry."""
    paths = set(map(forward_path, modules)) - {""}
    if not paths:
        return " (no call was made inside a module)"
    length = entry.name.count(".") + 1
    names = {name for path in paths for name in _runs_of_parts(path, length)}
    return did_you_mean(entry.name, names) or f" (a path is like {max(sorted(paths), key=len)})"


def _runs_of_parts(path: str, longest: int) -> Iterator[str]:
    """Yield each run of up to `longest` neighbouring parts of a path, such as "b.c" of "a.b.c.d"."""
    parts = path.split(".")
    for start in range(len(parts)):
        for length in range(1, longest + 1):
            yield ".".join(parts[start : start + length])


def _join_entries(modules: ModulesLike) -> str:
    if modules is None or isinstance(modules, str):
        return modules or ""
    try:
        text = ";".join(modules)
    except TypeError:
        raise UsageError(f"modules takes paths, such as 'layers.3', and not a {type(modules).__name__}") from None
    if not text:  # An empty text would choose every call.
        raise UsageError(f"modules={modules!r} chooses no module")
    return text


def _parse_entry(text: str) -> ModuleEntry:
    name = _INDEX.sub(r".\1", text.lstrip("+-").strip()).strip(".")
    if not name:
        raise UsageError(f"the entry {text!r} names no module; write them as in 'layers.3;-layers.3.attn'")
    return ModuleEntry(text.startswith("-"), name)
