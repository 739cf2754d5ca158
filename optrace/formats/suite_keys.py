"""Checking the keys of a suite (a JSON file of many cases), so that a misspelt or misplaced key is not ignored.

An *entry* is the object that describes one case. Other tools add their own keys to an entry and to the top level. So an
unknown key there is an error only if it resembles a key that optrace knows. In a tensor, every unknown key is an error.

A `LocatedObject` is a JSON object that knows its line numbers. `error_at(key, message)` makes an error that names the
key's line. `child(key)` returns the object under a key, and `children(key)` returns the list of objects under it.
"""

from collections.abc import Collection, Mapping

from optrace.formats.located_json import LocatedObject
from optrace.formats.spelling import intended_name

# Misspellings of these keys are not looked for. The first two only name the case, and "operation" is required.
_LABEL_KEYS = ("case_index", "case_name", "operation")
_ENTRY_KEYS = ("input_tensors", "output_tensors", "params", "view_shape", "tile_shape")
_TENSOR_KEYS = ("name", "shape", "dtype", "data_range", "format", "tensor_format", "need_trans")
_RANGE_KEYS = ("min", "max")

# Other words that people use for a key.
_SYNONYMS = {
    **dict.fromkeys(("parameters", "args", "arguments", "kwargs", "attrs", "attributes", "op_params"), "params"),
    **dict.fromkeys(("low", "lo", "lower", "lower_bound", "minimum", "min_value"), "min"),
    **dict.fromkeys(("high", "hi", "upper", "upper_bound", "maximum", "max_value"), "max"),
    **dict.fromkeys(("range", "value_range"), "data_range"),
    "inputs": "input_tensors",
    "outputs": "output_tensors",
}

# Keys that optrace does not read in this place, though the user would expect them to affect whether a case passes.
# Each has advice on what to do instead.
_ADVICE_IN_ENTRY = {
    **dict.fromkeys(
        ("criteria", "tolerance", "threshold", "atol", "rtol"), "a suite has no tolerances; pass --criteria"
    ),
    "data_range": "put 'data_range' in each input tensor",
    "world_size": "put 'world_size' in 'params'",
}
_ADVICE_AT_TOP_LEVEL = _ADVICE_IN_ENTRY | {
    **{key: f"put {key!r} in each case" for key in _ENTRY_KEYS},
    "test_cases": "all cases belong in one list, 'test_cases'",
}


def check_top_level_keys(root: LocatedObject) -> None:
    """Raise `CaseError` if the top level has a key that is misspelt, or that belongs in a case."""
    _reject_mistaken_keys(root, ("test_cases",), _ADVICE_AT_TOP_LEVEL)


def check_entry_keys(entry: LocatedObject) -> None:
    """Raise `CaseError` if an entry, its params or its tensors have a key that would be ignored by mistake."""
    advice_by_key = _ADVICE_IN_ENTRY | {key: f"write {key!r}" for key in _ENTRY_KEYS}
    _reject_mistaken_keys(entry, (*_LABEL_KEYS, *_ENTRY_KEYS), advice_by_key)
    _reject_mistaken_keys(entry.child("params"), ("world_size",), {"world_size": "write 'world_size'"})
    for tensor in entry.children("input_tensors") + entry.children("output_tensors", required=False):
        _reject_unknown_keys(tensor, "a tensor", _TENSOR_KEYS)
        _reject_unknown_keys(tensor.child("data_range"), "data_range", _RANGE_KEYS)


def _reject_mistaken_keys(json_object: LocatedObject, known: Collection[str], advice_by_key: Mapping[str, str]) -> None:
    """Raise `CaseError` for a key that is not `known`, if it equals, misspells or means a key of `advice_by_key`."""
    for key in json_object:
        if key not in known and (intended := _intended_key(key, advice_by_key)):
            raise json_object.error_at(key, f"{key!r} is not understood here: {advice_by_key[intended]}")


def _reject_unknown_keys(json_object: LocatedObject, description: str, known: Collection[str]) -> None:
    for key in json_object:
        if key not in known:
            intended = _intended_key(key, known)
            advice = f"write {intended!r}" if intended else f"its keys are {', '.join(known)}"
            raise json_object.error_at(key, f"{description} has no key {key!r}: {advice}")


def _intended_key(key: str, candidates: Collection[str]) -> str | None:
    """Return the candidate of which `key` is a misspelling or a synonym, if there is one."""
    synonym = _SYNONYMS.get(key.lower())
    return synonym if synonym in candidates else intended_name(key, candidates)
