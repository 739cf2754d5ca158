"""A case's file declares the oldest format version that can hold it."""

import json
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

import optrace
from optrace.model.dtypes import DTYPES
from optrace.store.versions import version_needed_by
from support import ROOT, cli, rows

DTYPES_OF_FORMAT_1 = {
    "bool", "int4", "int8", "int16", "int31", "int32", "int64", "uint4", "uint8", "uint16", "uint32", "uint64",
    "float4_e2m1fn", "float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz", "float8_e8m0fnu",
    "bfloat16", "float16", "float32", "float64", "complex32", "complex64", "complex128",
}  # fmt: skip


def versions_in(folder):
    return [json.loads(path.read_text())["format"] for path in Path(folder).rglob("*.json")]


def test_every_dtype_that_format_1_lacks_raises_the_version():
    unchanged = {name for name in DTYPES if version_needed_by(b'{"dtype":"%b"}' % name.encode()) == 1}
    assert unchanged == DTYPES_OF_FORMAT_1


@pytest.mark.parametrize("mode", [1, 2])
@pytest.mark.parametrize(
    ("given", "returned", "version"),
    [(np.float32, np.float16, 1), (ml_dtypes.float8_e3m4, np.float32, 2), (np.float32, ml_dtypes.float8_e3m4, 2)],
)
def test_a_recorded_case_and_its_export_declare_the_version_that_they_need(mode, given, returned, version):
    with optrace.capture(mode):
        optrace.op(name="cast")(lambda x: x.astype(returned))(np.ones(3, given))
    cli("export", "--output", "exported")
    assert versions_in("gen_case") == versions_in("exported") == [version]


def test_the_stored_corpus_of_format_2_still_opens_whole():
    corpus = ROOT / "tests/corpus/format-2"
    assert versions_in(corpus) == [2] * 7
    assert [row["status"] for row in rows("replay", corpus, "--impl", corpus / "ops.py")] == ["pass"] * 7


def test_the_stored_sharded_case_of_format_2_still_opens_whole():
    pytest.importorskip("jax")
    corpus = ROOT / "tests/corpus/format-2-sharding"
    assert versions_in(corpus) == [2]
    assert [row["status"] for row in rows("replay", corpus, "--impl", corpus / "ops.py")] == ["pass"]


def test_the_stored_cases_with_rows_of_format_2_still_open_whole():
    corpus = ROOT / "tests/corpus/format-2-rows"
    assert versions_in(corpus) == [2] * 4
    statuses = [row["status"] for row in rows("replay", corpus, "--impl", corpus / "ops.py")]
    assert sorted(statuses) == ["pass", "pass", "pass", "ran"]  # One was recorded in mode 1.
