"""A value file matches its name, and whatever is missing or damaged is written again."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import xxhash

import optrace
from disk_support import run_with_ops
from recording_support import double
from support import cli, rows

LFS_POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:" + b"0" * 64 + b"\nsize 8000\n"

DAMAGES = {
    "deleted": Path.unlink,
    "emptied": lambda path: path.write_bytes(b""),
    "truncated": lambda path: path.write_bytes(path.read_bytes()[:100]),
    "zeroed": lambda path: path.write_bytes(bytes(path.stat().st_size)),
    "lfs": lambda path: path.write_bytes(LFS_POINTER),
}


def test_what_is_hashed_is_what_is_written():
    program = """
        import threading
        x = np.zeros(1 << 19, np.int32)

        def count():
            while True:
                np.add(x, 1, out=x)

        threading.Thread(target=count, daemon=True).start()
        for _ in range(10):
            optrace.op("view")(lambda x: x[1:])(x)
    """
    run_with_ops(program, GEN_CASE=2)
    files = list(Path("gen_case").rglob("*.bin"))
    assert [xxhash.xxh3_128_hexdigest(file.read_bytes()) for file in files] == [file.stem for file in files]
    assert {case.result().size for case in optrace.load()} == {(1 << 19) - 1}


def contents(folder):
    return {path: path.read_bytes() for path in Path(folder).glob("double/**/*.*")}


@pytest.mark.parametrize("pattern", ["*.bin", "*.json"])
@pytest.mark.parametrize("damage", DAMAGES)
def test_capturing_or_saving_again_repairs_files(damage, pattern):
    def capture():
        with optrace.capture(2):
            double(np.arange(1000.0))

    capture()
    (case,) = optrace.load()
    case.save(Path("saved"))
    for folder, write_again in (("saved", lambda: case.save(Path("saved"))), ("gen_case", capture)):
        whole = contents(folder)
        for path in list(Path(folder).rglob(pattern)):
            DAMAGES[damage](path)
        write_again()
        assert contents(folder) == whole


@pytest.mark.parametrize("pattern", ["*.bin", "*.json"])
@pytest.mark.parametrize("damage", ["deleted", "truncated"])
def test_a_file_that_is_damaged_during_a_run_is_repaired(damage, pattern):
    with optrace.capture(2):
        for _ in range(3):
            double(np.arange(1000.0))
        whole = contents("gen_case")
        for path in list(Path("gen_case").rglob(pattern)):
            DAMAGES[damage](path)
        double(np.arange(1000.0))
    assert contents("gen_case") == whole


def test_a_damaged_file_is_not_linked_to():
    x = np.arange(1000.0)
    with optrace.capture(2):
        optrace.op("first")(np.sum)(x)
        DAMAGES["truncated"](next(Path("gen_case").rglob("*.bin")))
        optrace.op("second")(np.sum)(x)
    assert optrace.load(ops="second")[0].arguments()[0][0].tolist() == x.tolist()


@pytest.mark.parametrize("folder", ["gen_case", "gen_case/double"])
@pytest.mark.parametrize("mode", [1, 2])
def test_a_folder_that_is_deleted_during_a_run_is_written_again(mode, folder):
    with optrace.capture(mode):
        for round in range(3):
            if round == 2:
                shutil.rmtree(folder)
            double(np.ones(10))
            double(np.ones(5000))
    assert [row["calls"] for row in rows("ls")] == ([1, 1] if folder == "gen_case" else [3, 3])
    assert cli("log").stderr == ""
    assert sorted(case.arguments()[0][0].size for case in optrace.load()) == [10, 5000]
