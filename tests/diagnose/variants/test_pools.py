"""The commands that work on a case of which only some rows of a pool were recorded."""

import json
from pathlib import Path

import numpy as np
import pytest

import optrace
from optrace import Arg
from paged_support import attend, first_argument_has_rows, paged_attend, paged_write, queries, sparse_pool, write_cache
from support import ROOT, cli, python, record, rows, write

PAGES = 2**22  # 512 MiB, which are never touched
TABLE = np.array([[3_000_000, 70_000, 12], [900_001, -1, -1]], np.int32)
USED = [3_000_000, 70_000, 12, 900_001]
SLOTS = np.array([12_000_001, 280_002])


@pytest.fixture
def files(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(ROOT / "tests"))
    write("ref.py", "import paged_support\ndef attend(q, pool, table): return paged_support.attend(q, pool, table)")
    write(
        "bad.py", "import paged_support as p\ndef attend(q, pool, table): return p.attend_to_next_page(q, pool, table)"
    )


def attention_case():
    return record(paged_attend, queries(), sparse_pool(PAGES, USED), TABLE)


def test_reduce_cuts_the_pool_down(files):
    (row,) = rows(
        "reduce", attention_case().path, "--impl", "bad.py", "--ref", "ref.py", "-o", "small", "--budget", "2"
    )
    (small,) = optrace.load("small")
    assert small.record.tensors["pool"].shape[0] <= 16 and small.record.tensors["pool"].rows is None
    cli("replay", row["path"], "--impl", "bad.py", "--ref", "ref.py", status=1)


def test_reduce_says_when_the_failure_needs_the_whole_pool(files):
    write("short.py", "import paged_support as p\ndef attend(q, pool, t): return p.attend(q, pool, t.astype('int16'))")
    done = cli("reduce", attention_case().path, "--impl", "short.py", "--ref", "ref.py", "-o", "small", status=2)
    assert "it needs that many rows" in " ".join(done.stderr.split())


def test_a_repro_script_is_small_and_tells_the_kernels_apart(files):
    cli("repro", attention_case().path, "--impl", "bad.py", "--ref", "ref.py", "-o", "bug")
    (script,) = Path("bug").glob("repro*.py")
    assert python(script, check=False).returncode == 1
    python(script, "ref.py")
    assert sum(path.stat().st_size for path in Path("bug").rglob("*")) < 1 << 20


def test_bench_times_the_full_pool_and_counts_the_bytes_of_its_rows(files):
    (row,) = rows("bench", attention_case().path, "--impl", "ref.py", "--ref", "ref.py", "--seconds", "0.05")
    assert row["status"] == "pass" and row["gb_per_s"] < 100


def test_show_and_export(files):
    case = attention_case()
    (pool,) = [tensor for tensor in rows("show", case.path)[0]["inputs"] if tensor["name"] == "pool"]
    assert pool["shape"][0] == PAGES and pool["rows"]["indices"] == [0, *sorted(USED), PAGES - 1]
    assert "only some rows of pool" in " ".join(
        cli("export", case.path, "-o", "x", "--to", "prototxt", status=2).stderr.split()
    )
    for encoding in ("numbers", "file"):
        assert optrace.check(case.save(Path(encoding), encoding), attend).passed


@pytest.mark.parametrize("has_reference", [False, True])
def test_stress_passes_a_right_kernel_and_finds_a_fault(has_reference):
    def needs_contiguous_rows(pool, slots, new):
        write_cache(pool, slots, np.lib.stride_tricks.as_strided(new, strides=(8 * new.itemsize, new.itemsize)))

    case = record(paged_write, sparse_pool(PAGES, SLOTS // 4), SLOTS, queries())
    options = {"ref": write_cache if has_reference else None, "only": "layout", "budget": 1}
    assert optrace.stress(case, write_cache, **options).passed
    assert optrace.stress(case, needs_contiguous_rows, **options).status == "fail"


def test_stress_says_when_it_cannot_find_the_indices():
    def far_away(pool, table):
        return pool[table * 1000 + 7]

    op = optrace.op(args=lambda pool, table: {"pool": Arg(rows=table * 1000 + 7)})(far_away)
    verdict = optrace.stress(record(op, sparse_pool(PAGES, [4_000_007]), np.array([4000])), far_away)
    assert verdict.status == "skipped" and "no integer argument has the indices" in verdict.reason


@pytest.mark.parametrize("indices", [[3, 3], [9, 3], [-1, 3], [3, PAGES], None])
def test_a_file_with_wrong_rows_is_refused(indices):
    path = attention_case().path
    content = json.loads(path.read_text())
    content["tensors"]["pool"]["rows"] = {"indices": indices}
    path.write_text(json.dumps(content))
    with pytest.raises(optrace.CaseError, match="rows"):
        optrace.load(path)


def test_pages_in_a_list_and_a_scale_for_each_page_follow_the_cut():
    def scaled_pages(pool, table, scales, page_count):
        assert len(scales) == len(pool) == page_count
        return pool[table] * scales[table, None, None]

    pages = [30_000, 700]
    scales = np.arange(2**15, dtype=np.float32)
    case = record(first_argument_has_rows(scaled_pages), sparse_pool(2**15, pages), pages, scales, 2**15)
    assert optrace.stress(case, scaled_pages, only="layout", budget=1).passed
