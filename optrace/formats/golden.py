"""Goldens: a suite case's inputs and expected outputs, as a raw row-major file for each tensor and rank.

They lie in `<root>/<operation>/<JSON stem>/<case_index>_<case_name>/`. optrace adds a manifest, which says what
they were made for. Other tools write none, so their files can be checked only by number and size.
"""

import os
import shutil
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec
from msgspec.structs import replace

from optrace.model.elements import Array, pack
from optrace.model.errors import CaseError
from optrace.model.record import Outcome, Record, Tensor, Values
from optrace.store.case import Case, map_tensors
from optrace.store.case_file import read_text
from optrace.store.files import create_file, digest, safe_name, unique_name, value_file_path
from optrace.store.value_sources import FOLDER_VALUES

MANIFEST = "manifest"  # no `.json`, so that goldens may lie among their suites without being taken for cases


class _Manifest(msgspec.Struct):
    made_for: dict[str, Any]
    xxh3: dict[str, str]


@dataclass(frozen=True)
class GoldenValues:
    """The values of a suite's case, read from the folder of its golden."""

    folder: Path

    def read(self, case_path: Path, name: str, tensor: Tensor) -> Array | None:
        return FOLDER_VALUES.read(self.folder / MANIFEST, name, tensor)


def golden_folder(root: Path, case: Case) -> Path:
    folder = root.joinpath(*map(safe_name, (case.op, case.path.stem, case.id)))
    if not Path(os.path.realpath(folder)).is_relative_to(os.path.realpath(root)):
        raise CaseError(f"{folder}: a link leads outside {root}")
    return folder


def write_golden(folder: Path, case: Case, ranks: Iterable[Mapping[str, Array]]) -> None:
    """`ranks` has each rank's inputs and outputs, by name. The folder is replaced whole, or not at all."""
    draft, hashes, tensors = folder.with_name(f".{unique_name()}.tmp"), {}, dict(case.record.all_tensors)
    if folder.exists() and (strays := [p.name for p in folder.iterdir() if not _is_ours(p)]):
        raise CaseError(f"{folder}: replacing it would delete {min(strays)}, which is no golden of this case")
    try:
        for rank, arrays in enumerate(ranks):
            for name, file in _files(case.record, rank).items():
                data = pack(arrays[name], tensors[name], "rows")
                create_file(str(draft / file), data)
                hashes[file] = digest(data)
        manifest = msgspec.json.encode(_Manifest(_essence(case.record), hashes))
        create_file(str(draft / MANIFEST), msgspec.json.format(manifest) + b"\n")
        shutil.rmtree(folder, ignore_errors=True)
        draft.rename(folder)
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def _is_ours(path: Path) -> bool:
    return path.name == MANIFEST or path.match("input*_rank_*.bin") or path.match("output*_rank_*.bin")


def with_golden(case: Case, root: Path, rank: int = 0) -> Case:
    """The case with this rank's golden values. Raises `CaseError` if there are none, or they no longer fit it."""
    folder, files = golden_folder(root, case), _files(case.record, rank)
    if not folder.is_dir():
        raise CaseError(f"there is no golden at {folder}; write it with optrace golden")
    manifest = _manifest(folder)
    if misfit := (manifest and _change(manifest.made_for, case.record)) or _misfit(folder, case.record):
        raise CaseError(f"the golden {folder} no longer fits its case: {misfit}; write it again with optrace golden")
    hashes = manifest.xxh3 if manifest else {}
    values = {name: Values(file=file, xxh3=hashes.get(file), order="rows") for name, file in files.items()}
    record = map_tensors(case.record, lambda name, tensor: replace(tensor, values=values[name]))
    return Case(record, case.path, case.id, case.in_suite, GoldenValues(folder))


def _files(record: Record, rank: int) -> dict[str, str]:
    """By tensor: `input_rank_0.bin`, then `input1_rank_0.bin` and so on."""
    sides = {"input": record.tensors, "output": (record.outcome or Outcome()).tensors}
    return {name: f"{side}{i or ''}_rank_{rank}.bin" for side, names in sides.items() for i, name in enumerate(names)}


def _manifest(folder: Path) -> _Manifest | None:
    path = folder / MANIFEST
    if not os.path.lexists(path):
        return None
    try:
        return msgspec.json.decode(read_text(Path(value_file_path(path, MANIFEST))), type=_Manifest)
    except (msgspec.MsgspecError, RecursionError, UnicodeError) as error:
        raise CaseError(f"{path}: {error}; write the golden again with optrace golden") from error


def _essence(record: Record) -> dict[str, Any]:
    """All that the values may depend on, as JSON."""
    sides = {"input": record.tensors, "output": record.outputs}
    tensors = {f"{side} {i}": t for side, named in sides.items() for i, t in enumerate(named.values())}
    facts: dict[str, Any] = {key: str(tensor) for key, tensor in tensors.items()}
    facts |= {f"the range of {key}": t.distribution for key, t in tensors.items() if t.distribution}
    params = {f"the param {name}": node for name, node in record.params.items()}
    essence: dict[str, Any] = msgspec.json.decode(msgspec.json.encode({"the op": record.op} | params | facts))
    return essence


def _change(old: dict[str, Any], record: Record) -> str | None:
    new = _essence(record)
    for key in new | old:
        if new.get(key) != old.get(key):
            was, now = (msgspec.json.encode(side.get(key)).decode() for side in (old, new))
            return f"{key} was {was}, and is now {now}"
    return None


def _misfit(folder: Path, record: Record) -> str | None:
    ranks, tensors = record.world_size or 1, dict(record.all_tensors)
    if any((folder / file).exists() for file in _files(record, ranks).values()):
        return f"it is for more ranks than {ranks}"
    for name, file in (item for rank in range(ranks) for item in _files(record, rank).items()):
        if not (folder / file).is_file():
            return f"{file} is missing"
        if (size := (folder / file).stat().st_size) != tensors[name].nbytes:
            return f"{file} has {size:,} bytes, and {tensors[name]} takes {tensors[name].nbytes:,}"
    return None
