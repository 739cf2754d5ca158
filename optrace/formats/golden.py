"""Writing and reading goldens: folders with the inputs and the expected outputs of a test case.

A *suite* is a JSON file of cases that have no values. A *golden* supplies the values for one such case. It has a *value
file* of raw row-major bytes for each tensor and each rank. A rank is one process of a distributed call. The golden's
path is `<root>/<operation>/<JSON stem>/<case_index>_<case_name>/`.

optrace adds a *manifest*, which says what case the files were made for. Other tools write no manifest, so only the
number and the sizes of their files can be checked.

A `Record` is the content of a case. Its `tensors` describe the inputs, and its `outputs` describe the outputs.
"""

import os
import shutil
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec
from msgspec.structs import replace

from optrace.model.elements import Array, pack_elements
from optrace.model.errors import CaseError
from optrace.model.record import Record, StoredValues, Tensor
from optrace.store.case import Case, map_tensors
from optrace.store.case_file import read_text
from optrace.store.files import create_file, digest, safe_name, unique_name
from optrace.store.value_sources import FOLDER_VALUES

_MANIFEST_NAME = "manifest"  # It has no `.json` suffix, so that it is not mistaken for a case.


class _GoldenManifest(msgspec.Struct):
    made_for: dict[str, Any]  # the facts of the case on which the values depend
    xxh3: dict[str, str]  # the XXH3 hash of each value file, by the file's name


@dataclass(frozen=True)
class GoldenValues:
    """The values of a suite's case, read from the folder of its golden.

    A `Case` calls `read` to get the values of a tensor.
    """

    folder: Path

    def read(self, case_path: Path, name: str, tensor: Tensor) -> Array | None:
        # `FOLDER_VALUES` looks for value files in the folder of the path that it gets. So it gets the manifest's path.
        return FOLDER_VALUES.read(self.folder / _MANIFEST_NAME, name, tensor)


def golden_folder(root: Path, case: Case) -> Path:
    """Return the folder of this case's golden. Raises `CaseError` if a link would lead it outside `root`."""
    folder = root / safe_name(case.op) / safe_name(case.path.stem) / safe_name(case.id)
    if not Path(os.path.realpath(folder)).is_relative_to(os.path.realpath(root)):
        raise CaseError(f"{folder}: a link leads outside {root}")
    return folder


def write_golden(folder: Path, case: Case, arrays_per_rank: Iterable[Mapping[str, Array]]) -> None:
    """Write a golden. The folder is replaced whole, or not at all.

    `arrays_per_rank` has a mapping for each rank, from the names of the inputs and outputs to their values.
    """
    _check_replaceable(folder)
    temporary_folder = folder.with_name(f".{unique_name()}.tmp")
    try:
        hashes = _write_value_files(temporary_folder, case.record, arrays_per_rank)
        manifest = msgspec.json.encode(_GoldenManifest(_case_facts(case.record), hashes))
        create_file(str(temporary_folder / _MANIFEST_NAME), msgspec.json.format(manifest) + b"\n")
        shutil.rmtree(folder, ignore_errors=True)
        temporary_folder.rename(folder)
    finally:
        shutil.rmtree(temporary_folder, ignore_errors=True)


def _check_replaceable(folder: Path) -> None:
    """Raise `CaseError` unless the folder is absent, or has only files that its manifest lists."""
    if not os.path.lexists(folder):
        return
    try:
        manifest = _read_manifest(folder)
    except CaseError:
        manifest = None
    own_names = {_MANIFEST_NAME, *manifest.xxh3} if manifest else set()
    other_names = [path.name for path in folder.iterdir() if path.name not in own_names or not path.is_file()]
    if other_names:
        raise CaseError(f"{folder}: replacing it would delete {min(other_names)}, which optrace may not have written")


def _write_value_files(folder: Path, record: Record, arrays_per_rank: Iterable[Mapping[str, Array]]) -> dict[str, str]:
    """Write a file for each tensor and rank. Return the hash of each file, by its name."""
    tensors = dict(record.all_tensors)
    hashes = {}
    for rank, arrays in enumerate(arrays_per_rank):
        for name, file_name in _file_names(record, rank).items():
            data = pack_elements(arrays[name], tensors[name], order="rows")  # bytes, in row-major order
            create_file(str(folder / file_name), data)
            hashes[file_name] = digest(data)
    return hashes


def with_golden(case: Case, root: Path, rank: int = 0) -> Case:
    """Return the case with this rank's golden values. Raises `CaseError` if there are none, or they do not fit it."""
    folder = golden_folder(root, case)
    if not folder.is_dir():
        raise CaseError(f"there is no golden at {folder}; write it with optrace golden")
    manifest = _read_manifest(folder)
    problem = _describe_changed_fact(manifest.made_for, case.record) if manifest else None
    if problem is None:
        problem = _describe_wrong_files(folder, case.record)
    if problem:
        raise CaseError(f"the golden {folder} no longer fits its case: {problem}; write it again with optrace golden")
    hashes = manifest.xxh3 if manifest else {}
    # Each tensor's description is given the name and the hash of its file. The files are read only when needed.
    values = {
        name: StoredValues(file=file_name, xxh3=hashes.get(file_name), order="rows")
        for name, file_name in _file_names(case.record, rank).items()
    }
    record = map_tensors(case.record, lambda name, tensor: replace(tensor, values=values[name]))
    return Case(record, path=case.path, id=case.id, in_suite=case.in_suite, source=GoldenValues(folder))


def _file_names(record: Record, rank: int) -> dict[str, str]:
    """Return the name of each tensor's file: `input_rank_0.bin`, then `input1_rank_0.bin`, and so on."""
    outputs = record.outcome.tensors if record.outcome else {}
    file_names = {}
    for kind, tensors in (("input", record.tensors), ("output", outputs)):
        for position, name in enumerate(tensors):
            stem = f"{kind}{position}" if position else kind
            file_names[name] = f"{stem}_rank_{rank}.bin"
    return file_names


def _read_manifest(folder: Path) -> _GoldenManifest | None:
    path = folder / _MANIFEST_NAME
    if not os.path.lexists(path):
        return None
    try:
        return msgspec.json.decode(read_text(path), type=_GoldenManifest)
    except (msgspec.MsgspecError, RecursionError, UnicodeError) as error:
        raise CaseError(
            f"{path}: {error}; remove its folder, and write the golden again with optrace golden"
        ) from error


def _case_facts(record: Record) -> dict[str, Any]:
    """Return everything that a golden's values may depend on, as JSON data. The keys are phrases such as "the op"."""
    tensors = {f"input {position}": tensor for position, tensor in enumerate(record.tensors.values())}
    tensors |= {f"output {position}": tensor for position, tensor in enumerate(record.outputs.values())}
    facts: dict[str, Any] = {"the op": record.op}
    facts |= {f"the param {name}": value for name, value in record.params.items()}
    facts |= {label: str(tensor) for label, tensor in tensors.items()}
    facts |= {f"the range of {label}": tensor.distribution for label, tensor in tensors.items() if tensor.distribution}
    # After a round trip through JSON, the facts compare equal to those that are read from a manifest.
    as_json: dict[str, Any] = msgspec.json.decode(msgspec.json.encode(facts))
    return as_json


def _describe_changed_fact(old_facts: dict[str, Any], record: Record) -> str | None:
    """Name the first fact in which the case differs from the one that the golden was made for, if there is one."""
    new_facts = _case_facts(record)
    for key in new_facts | old_facts:
        old, new = old_facts.get(key), new_facts.get(key)
        if old != new:
            return f"{key} was {msgspec.json.encode(old).decode()}, and is now {msgspec.json.encode(new).decode()}"
    return None


def _describe_wrong_files(folder: Path, record: Record) -> str | None:
    """Say how the number or the sizes of the value files do not fit the case. Return None if they do."""
    rank_count = record.world_size or 1  # `world_size` is 0 for a call that is not distributed.
    files_of_extra_rank = _file_names(record, rank=rank_count).values()
    if any((folder / file_name).exists() for file_name in files_of_extra_rank):
        return f"it is for more ranks than {rank_count}"
    tensors = dict(record.all_tensors)
    for rank in range(rank_count):
        for name, file_name in _file_names(record, rank).items():
            path, tensor = folder / file_name, tensors[name]
            if not path.is_file():
                return f"{file_name} is missing"
            size = path.stat().st_size
            if size != tensor.nbytes:
                return f"{file_name} has {size:,} bytes, and {tensor} takes {tensor.nbytes:,}"
    return None
