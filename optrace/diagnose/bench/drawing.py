"""Giving each timed call its own input values. They are kept in files, from which the timed processes copy them.

*Fresh* values differ from the recorded ones, so that a kernel cannot return stored results. They are just as valid:
indices stay in range, for example. A *round* is several calls that are made one after another.
"""

import secrets
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np
from msgspec.structs import replace

from optrace.diagnose.variants.fresh import FreshValues
from optrace.model.dtypes import DTYPES
from optrace.model.elements import Array, most_compact_order, pack_elements, unpack_elements
from optrace.model.record import Tensor
from optrace.runtime.memory import tensors_with_touched_rows
from optrace.runtime.rows.guessing import is_index_tensor
from optrace.store.case import Case, map_tensors

_MOST_INPUTS_VARIED_ALONE = 4  # how many inputs are tried as the only one that varies


class InputVariation(NamedTuple):
    """Which inputs get fresh values. With `only_scales`, each is only multiplied by one factor."""

    varied_inputs: tuple[str, ...] = ()
    only_scales: bool = False
    # Both integer and float inputs vary, so varying only the floats can be tried next.
    varies_integers_too: bool = False

    def __str__(self) -> str:
        names = ", ".join(self.varied_inputs)
        return f"{names} only scaled" if self.only_scales else f"other values only in {names}"


NO_VARIATION = InputVariation()


class DrawnCall(NamedTuple):
    """A case with the values for one call. The inputs in `fresh_value_files` have fresh values, and the rest do not."""

    case: Case
    fresh_value_files: Mapping[str, Path]

    def inputs_that_differ_from(self, other: Self) -> list[str]:
        return [
            name
            for name in self.case.record.tensors
            if self.fresh_value_files.get(name) != other.fresh_value_files.get(name)
        ]


@dataclass(frozen=True)
class _FileValues:
    """The source of a drawn call's values: its files, and for other inputs the recorded case.

    A `Case` calls `read` to get the values of an input. `tensor` is the description of that input.
    """

    recorded: Case
    files: Mapping[str, Path]

    def read(self, case_path: Path, name: str, tensor: Tensor) -> Array:
        if name not in self.files:
            return self.recorded.read_input(name)
        recorded = self.recorded.record.tensors[name]
        # `pack_elements` wrote the elements in the most compact order, and `unpack_elements` views them in the tensor's
        # shape again.
        return unpack_elements(np.memmap(self.files[name], mode="r"), recorded, most_compact_order(recorded))


def without_values(case: Case, files: Mapping[str, Path]) -> Case:
    """Return the case without its expected values, and with the inputs in these files in place of the recorded ones."""
    # The record is the content of the case's file. It describes each input and output, and may hold their values.
    record = map_tensors(case.record, lambda _, tensor: replace(tensor, values=None))
    return Case(record, case.path, case.id, source=_FileValues(case, files))


class CallDrawer:
    """Draws the calls of one case, and keeps their values in `folder`."""

    def __init__(self, case: Case, folder: Path) -> None:
        self._case = case
        self._folder = folder

    @cached_property
    def _fresh(self) -> FreshValues:
        """The source of fresh values. Its `changing_inputs` names the inputs that it can change."""
        case = self._case
        # The call does not read a tensor whose role is "out" or "scratch".
        inputs = [name for name, tensor in case.record.tensors.items() if tensor.role not in ("out", "scratch")]
        if tensors_with_touched_rows(case.record.tensors):
            # The case stores only the rows of some large tensor that the call touches. The integers may choose those
            # rows, so they must not change.
            inputs = [name for name in inputs if not is_index_tensor(case.record.tensors[name])]
        with case.errors_as_unreadable():  # An error in here is blamed on the case's file.
            return FreshValues({name: case.read_input(name) for name in inputs})

    def list_variations(self) -> list[InputVariation]:
        """Return the ways to draw calls, from the one that changes most to the one that changes least."""
        names, floats = tuple(self._fresh.changing_inputs), tuple(self._fresh.changing_float_inputs)
        largest_first = sorted(floats or names, key=lambda name: -self._case.record.tensors[name].count)
        variations = [
            InputVariation(names, varies_integers_too=bool(floats) and names != floats),
            InputVariation(floats),
            InputVariation(floats, only_scales=True),
            *(InputVariation((name,)) for name in largest_first[:_MOST_INPUTS_VARIED_ALONE]),
        ]
        return list(dict.fromkeys(variation for variation in variations if variation.varied_inputs))

    def draw_round(self, variation: InputVariation, call_count: int) -> list[DrawnCall]:
        """Return calls with values that nobody can predict. The files of the round before are deleted."""
        for old_file in self._folder.iterdir():
            old_file.unlink()
        if not variation.varied_inputs:
            return [DrawnCall(self._case, {})] * call_count
        shared = {name: self._draw_file(name, variation) for name in weights_among(self._case, variation)}
        calls = []
        for _ in range(call_count):
            files = {name: shared.get(name) or self._draw_file(name, variation) for name in variation.varied_inputs}
            calls.append(DrawnCall(without_values(self._case, files), files))
        return calls

    def _draw_file(self, name: str, variation: InputVariation) -> Path:
        tensor = self._case.record.tensors[name]
        path = self._folder / secrets.token_hex()
        with self._case.errors_as_unreadable():
            values = self._fresh.draw(name, secrets.randbits(64), variation.only_scales)
            path.write_bytes(pack_elements(values, tensor, most_compact_order(tensor)).data)
        return path


def weights_among(case: Case, variation: InputVariation) -> list[str]:
    """Return the varied inputs that get fresh values only once in a round, and not for each call.

    These are a model's parameters, provided that some other float input varies too. A program passes the same weights
    again and again, so a kernel may rightly keep them in a packed form.
    """
    tensors = case.record.tensors
    floats = [name for name in variation.varied_inputs if DTYPES[tensors[name].dtype].is_float_or_complex]
    # `traits` are a framework's flags on a tensor. A parameter that the call updates is not taken for a weight.
    weights = [name for name in floats if "parameter" in tensors[name].traits and name not in case.record.outputs]
    return weights if weights != floats else []
