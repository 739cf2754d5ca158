"""The settings of capture, and how they are read from the `GEN_CASE*` environment variables.

Capture records a program's calls of ops. It writes a call either as a case, which is a file from which the call can be
run again, or as lines in a log. A call's "values" are the elements of its tensors.
"""

import os
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

from optrace.model.errors import UsageError
from optrace.model.mask import OpMask
from optrace.model.scope import ChosenCalls
from optrace.model.scope.modules import ModuleChoice, ModulesLike
from optrace.model.scope.numbers import NumberChoice, NumbersLike, to_checked_text

_MODES = (0, 1, 2, 3)
_VALID_MODES = "0 (off), 1 (cases without values), 2 (cases with values) or 3 (log lines only)"
# An input is "marked real" by `Arg(real=True)`, which says that random values cannot replace its own.
_VALID_INPUT_ENCODINGS = "0 (only inputs marked real), 1 (numbers) or 2 (hex)"
_VALID_OUTPUT_ENCODINGS = "0 (no output values), 1 (numbers) or 2 (hex)"
_VALID_SWITCHES = "1 or 0, on or off, true or false"
_VALID_STEPS = "numbers and ranges from 0, as in '150-152,900', or 'signal'"  # see `Settings.steps`
_VALID_MODULES = "paths with ';' between them, as in 'layers.3;-layers.3.attn'"
_VALID_RANKS = "numbers and ranges from 0, as in '0,4-7'"
_SIZE_EXPONENTS = {"": 0, "k": 1, "m": 2, "g": 3, "t": 4}


@dataclass(frozen=True)
class Settings:
    """What to record, and how. Each field comes from one environment variable, which `_VARIABLES` names."""

    mode: int = 0  # 0 is off, 1 writes cases without values, 2 writes cases with values, 3 writes log lines
    dir: str = "."  # the directory that holds the `gen_case` folder
    # The mask, which is a list of op names and patterns that says which ops to record. In "+abs;-aten.*", the `+` asks
    # for the values of `abs` even in modes 1 and 3, and the `-` leaves out the ops that match. Empty means all ops.
    ops: str = ""
    # The turns of the program's main loop to record, as in "150-152,900". The word "signal" stands for the turn that
    # follows each SIGUSR2 which the process receives. Empty means all turns.
    steps: str = ""
    # The layers of the model whose calls are recorded, as in "layers.3;-attn". A `-` leaves one out. Empty means all.
    modules: str = ""
    ranks: str = ""  # the processes of a distributed job that record, as in "0,4-7"; empty means all
    records_nested_ops: bool = False  # whether ops that are called inside other ops are recorded too
    # How a case holds its input values: 1 as JSON numbers, 2 as hex text, and None chooses by their size. With 0, it
    # holds only the inputs that the user has marked with `Arg(real=True)`, because random values cannot replace them.
    input_encoding: int | None = None
    puts_values_in_files: bool = False  # whether even small tensors' values go to separate files beside the case
    output_encoding: int | None = None  # 0 keeps no output values, 1 and 2 are as for inputs, None follows the inputs
    # The most cases with values for each signature, which is one op with one set of shapes, dtypes and other arguments.
    cases_per_signature: int | None = None
    max_bytes: int | None = None  # the most disk space to use; None means a quarter of the free space
    syncs_after_each_op: bool = False  # whether to wait after each op until the device, such as a GPU, has finished
    stats: bool = False  # whether modes 1 and 3 log a few statistics of each result, such as its norm and its hash
    inside_jit: bool = False  # whether decorated ops are recorded under `jax.jit` and `torch.compile` too
    log: str | None = None  # the file for log lines and messages; None means stderr

    @classmethod
    def read(cls, environ: Mapping[str, str], **overrides: Any) -> "Settings":
        """Return settings from the variables, except for the fields in `overrides`. Empty variables are ignored."""
        fields = dict(overrides)
        for field, variable in _VARIABLES.items():
            if field in overrides:
                continue
            if text := environ.get(variable.name, "").strip():
                fields[field] = variable.read(text)
        fields["dir"] = os.path.abspath(fields.get("dir", "."))
        return cls(**fields)

    @property
    def folder(self) -> str:
        """The path of the folder to which cases are written."""
        return os.path.join(self.dir, "gen_case")

    @property
    def scope(self) -> ChosenCalls:
        """The fields `steps`, `modules` and `ranks`, parsed. The result is false if all three are empty."""
        return ChosenCalls(
            NumberChoice(self.steps, "step"), ModuleChoice(self.modules), NumberChoice(self.ranks, "rank")
        )

    @property
    def writes_cases(self) -> bool:
        """Whether any call can become a case. In mode 3, only the ops that have a `+` in `ops` do."""
        return self.mode in (1, 2) or (self.mode == 3 and "+" in self.ops)


def checked_mode(mode: object) -> int:
    """Return the mode as a plain `int`. Raises `UsageError` if it is not a mode."""
    if isinstance(mode, bool) or mode not in _MODES:
        raise UsageError(f"mode {mode!r} is not valid: use {_VALID_MODES}")
    return _MODES.index(mode)


def checked_mask(ops: str) -> str:
    """Return a text for `Settings.ops` unchanged. Raises `UsageError` if it cannot be parsed."""
    OpMask(ops)
    return ops


def checked_scope(steps: NumbersLike, modules: ModulesLike, ranks: NumbersLike) -> dict[str, str]:
    """Return the arguments that are not None as texts for `Settings`, by field name.

    Raises `UsageError` if an argument is not valid.
    """
    fields = {}
    if steps is not None:
        fields["steps"] = to_checked_text(steps, "step")
    if modules is not None:
        fields["modules"] = _checked_modules(modules)
    if ranks is not None:
        fields["ranks"] = to_checked_text(ranks, "rank")
    return fields


def _checked_modules(modules: ModulesLike) -> str:
    return str(ModuleChoice(modules))


def variable_of(field: str) -> str:
    """Return the name of the environment variable behind a field of `Settings`."""
    return _VARIABLES[field].name


def absolute_path(path: str | os.PathLike[str]) -> str:
    return os.path.abspath(os.path.expanduser(path))


def _parse_number(text: str, highest: int) -> int:
    number = int(text)
    if not 0 <= number <= highest:
        raise ValueError(text)
    return number


def _parse_switch(text: str) -> bool:
    if text.lower() in ("1", "on", "true", "yes"):
        return True
    if text.lower() in ("0", "off", "false", "no"):
        return False
    raise ValueError(text)


def _parse_size(text: str) -> int:
    """Return a size in bytes. As in coreutils, `2G` and `2GiB` count in powers of 1024, and `2GB` in powers of 1000."""
    match = re.fullmatch(r"([\d_.]+(?:e\d\d?)?) *([kmgt]?)(i?b?)", text.lower())
    if not match:
        raise ValueError(text)
    number, prefix, suffix = match.groups()
    base = 1000 if suffix == "b" else 1024
    return int(float(number) * base ** _SIZE_EXPONENTS[prefix])


class _CaptureVariable(NamedTuple):
    """An environment variable, and how its text becomes a setting."""

    name: str
    parse: Callable[[str], Any]  # raises ValueError
    valid_values: str  # for the error message

    def read(self, text: str) -> Any:
        try:
            return self.parse(text)
        except ValueError:
            raise UsageError(f"{self.name}={text!r} is not valid: use {self.valid_values}") from None


_parse_mode = partial(_parse_number, highest=3)
_parse_encoding = partial(_parse_number, highest=2)
_parse_count = partial(_parse_number, highest=2**62 - 1)

# The variable behind each field of `Settings`.
_VARIABLES = {
    "mode": _CaptureVariable("GEN_CASE", _parse_mode, _VALID_MODES),
    "dir": _CaptureVariable("GEN_CASE_DIR", absolute_path, "a folder"),
    "ops": _CaptureVariable("GEN_CASE_OP_NAME", checked_mask, "names with ';' between them, as in 'conv;+abs;-aten.*'"),
    "steps": _CaptureVariable("GEN_CASE_STEPS", partial(to_checked_text, kind="step"), _VALID_STEPS),
    "modules": _CaptureVariable("GEN_CASE_MODULES", _checked_modules, _VALID_MODULES),
    "ranks": _CaptureVariable("GEN_CASE_RANKS", partial(to_checked_text, kind="rank"), _VALID_RANKS),
    "records_nested_ops": _CaptureVariable("GEN_CASE_DUMP_INTERNAL", _parse_switch, _VALID_SWITCHES),
    "input_encoding": _CaptureVariable("GEN_CASE_DUMP_DATA", _parse_encoding, _VALID_INPUT_ENCODINGS),
    "puts_values_in_files": _CaptureVariable("GEN_CASE_DUMP_DATA_FILE", _parse_switch, _VALID_SWITCHES),
    "output_encoding": _CaptureVariable("GEN_CASE_DUMP_DATA_OUTPUT", _parse_encoding, _VALID_OUTPUT_ENCODINGS),
    "cases_per_signature": _CaptureVariable("GEN_CASE_LIMIT", _parse_count, "a number of cases, such as 3"),
    "max_bytes": _CaptureVariable("GEN_CASE_MAX_BYTES", _parse_size, "a size, such as 500MB or 2G"),
    "syncs_after_each_op": _CaptureVariable("GEN_CASE_SYNC", _parse_switch, _VALID_SWITCHES),
    "stats": _CaptureVariable("GEN_CASE_STATS", _parse_switch, _VALID_SWITCHES),
    "inside_jit": _CaptureVariable("GEN_CASE_INSIDE_JIT", _parse_switch, _VALID_SWITCHES),
    "log": _CaptureVariable("GEN_CASE_LOG", absolute_path, "a file's path"),
}
