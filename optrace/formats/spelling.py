"""Guessing which name the user meant by a misspelt one: a key in a file, or an op's name in the option `--ops`."""

import re
from collections.abc import Collection, Iterable

# The similarity of `param` and `params` is above this. That of `input_shape` and `tile_shape` is below it.
_LEAST_SIMILARITY = 0.8
_MOST_LISTED_OPS = 5


def intended_name(name: str, known: Iterable[str], least_similarity: float = _LEAST_SIMILARITY) -> str | None:
    """Return the known name that `name` probably misspells, if any. Letter case and punctuation do not count."""
    from difflib import get_close_matches  # It is imported here because most commands never need it.

    known_by_letters = {_letters_and_digits(known_name): known_name for known_name in known}
    matches = get_close_matches(_letters_and_digits(name), known_by_letters, n=1, cutoff=least_similarity)
    return known_by_letters[matches[0]] if matches else None


def _letters_and_digits(name: str) -> str:
    """Return the letters and digits of a name, in lower case."""
    return re.sub(r"[\W_]", "", name.lower())


def suggest_ops(entry: str, ops: Collection[str]) -> str:
    """Return a hint such as " (did you mean softmax?)" for `entry`, which is one name in `--ops`.

    The hint is empty if none of `ops` is similar.
    """
    names = re.split(r"[,|\s]+", entry)
    if len(names) > 1 and any(_similar_ops(name, ops) for name in names):
        return " (put ';' between the names)"
    similar_ops = _similar_ops(entry, ops)
    return f" (did you mean {list_ops(similar_ops)}?)" if similar_ops else ""


def _similar_ops(name: str, ops: Collection[str]) -> list[str]:
    """Return the ops that are most similar to `name`, in whole or in part: `addmm` finds `aten.addmm.default`."""
    name = name.removeprefix("torch.").removeprefix("ops.")
    ops_by_short_name: dict[str, list[str]] = {}
    for op in ops:
        for short_name in _short_names(op):
            ops_by_short_name.setdefault(_letters_and_digits(short_name), []).append(op)
    nearest = intended_name(name, ops_by_short_name)
    return ops_by_short_name[nearest] if nearest else []


def _short_names(op: str) -> set[str]:
    """Return each sequence of adjacent parts of a dotted name. For `a.b`, those are `a`, `b` and `a.b`."""
    parts = op.split(".")
    return {".".join(parts[start:end]) for end in range(1, len(parts) + 1) for start in range(end)}


def list_ops(ops: Collection[str]) -> str:
    """Return the first few names in alphabetical order, and the number of the others."""
    listed = ", ".join(sorted(ops)[:_MOST_LISTED_OPS])
    other_count = len(ops) - _MOST_LISTED_OPS
    return f"{listed} and {other_count} more" if other_count > 0 else listed
