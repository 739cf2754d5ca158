import runpy

import ml_dtypes
import numpy as np
import pytest

import optrace
from pairing_support import RANDOM, diff, first_cause, record_runs, record_taps, spoil, table, tap_as_port
from support import ROOT, python, write

LAYOUTS = {
    "same": lambda x: x,
    "flat": lambda x: x.reshape(-1),
    "transposed": lambda x: x[0].T.copy(),
    "heads first": lambda x: x.reshape(6, 4, 8).transpose(1, 0, 2),
    "padded with zeros": lambda x: np.pad(x, ((0, 0), (0, 2), (0, 5))),
    "padded on the left": lambda x: np.concatenate([RANDOM.standard_normal((4, 32), np.float32), x[0]]),
    "bfloat16": lambda x: x.astype(ml_dtypes.bfloat16),
    "bfloat16 widened": lambda x: x.astype(ml_dtypes.bfloat16).astype(np.float32),
}
FUSIONS = {
    "side by side": lambda parts: np.concatenate(parts, -1),
    "stacked": np.stack,
    "by head": lambda parts: np.stack([part.reshape(6, 4, 8) for part in parts], 2).reshape(6, 96),
}
SHARDED_MLP = """
    import os
    import sys

    import numpy as np

    from optrace import tap

    ranks, rank = int(os.environ.get("WORLD_SIZE", 1)), int(os.environ.get("RANK", 0))
    random = np.random.default_rng(0)
    x = random.standard_normal((5, 12))
    for layer in range(3):
        up, down = random.standard_normal((2, 32, 12)) / 4
        shards = np.split(np.arange(32), ranks)
        shift = int(sys.argv[1]) * (layer == 1)
        hidden = [np.tanh(x @ up[rows - shift * index].T) for index, rows in enumerate(shards)]
        terms = [part @ down[rows] for part, rows in zip(hidden, shards)]
        name = f"shard{layer}" if ranks > 1 else f"whole{layer}"
        tap(f"{name}.hidden", hidden[rank])
        tap(f"{name}.term", terms[rank])
        x = x + sum(terms)
"""


def tap_fused(fuse, spoil_v=np.asarray):
    parts = []

    def note(layer, name, value):
        parts.append(spoil_v(value) if (layer, name) == (2, "v") else value)
        if name == "out":
            tap_as_port(layer, "qkv", fuse(parts[-4:-1]))
            tap_as_port(layer, name, value)

    return note


@pytest.mark.parametrize("layout", LAYOUTS)
def test_each_tap_finds_its_own_partner(layout):
    record_runs(lambda layer, name, value: tap_as_port(layer, name, LAYOUTS[layout](value)))
    rows = table("--ignore-extra", "B", status=0) if "padded" in layout else table(status=0)
    expected = [(f"layers.{layer}.{name}", f"blk{layer}_{name}") for layer in range(4) for name in [*"qkv", "out"]]
    assert [(row["module"], row["b"]["tensor"]) for row in rows] == expected
    assert {row["paired_by"] for row in rows} == {"values"}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_fault_is_blamed_on_its_layer(layout):
    def note(layer, name, value):
        tap_as_port(layer, name, LAYOUTS[layout](value))

    record_runs(note, spoil(2, "k", lambda k: k * np.float32(1.05)))
    assert first_cause() == "layers.2.k"


@pytest.mark.parametrize("fusion", FUSIONS)
def test_a_fused_tap_pairs_with_each_of_its_parts(fusion):
    record_runs(tap_fused(FUSIONS[fusion]))
    assert len(table(status=0)) == len(table(status=0, folders="ba")) == 16


@pytest.mark.parametrize("fusion", FUSIONS)
def test_a_wrong_part_of_a_fused_tap_is_not_taken_for_padding(fusion):
    record_runs(tap_fused(FUSIONS[fusion], lambda v: RANDOM.standard_normal(v.shape, np.float32)))
    assert first_cause() == "layers.2.v"


def test_a_port_that_works_token_by_token():
    tensors = []
    record_runs(lambda *arguments: tensors.append(arguments))
    with optrace.capture(2, dir="tokens"):
        for token in range(6):
            for layer, name, value in tensors:
                tap_as_port(layer, name, value[0, token])
    assert len(table(status=0, folders=["a", "tokens"])) == len(table(status=0, folders=["tokens", "a"])) == 6 * 16


@pytest.mark.parametrize("shift", [0, 1])
def test_shards_and_partial_sums_under_other_names(shift):
    script = write("mlp.py", SHARDED_MLP)
    python(script, 0, GEN_CASE=2, GEN_CASE_DIR="a")
    for rank in range(2):
        python(script, shift, GEN_CASE=2, GEN_CASE_DIR="b", GEN_CASE_RUN="sharded", RANK=rank, WORLD_SIZE=2)
    if shift:
        assert first_cause() == "whole1.hidden"
    else:
        assert {row["layout"] for row in table(status=0)} == {"A [:, 0:16]", "A [:, 16:32]", "B summed over 2 ranks"}


def test_unrelated_values_do_not_pair():
    for folder in "ab":
        noise = {f"noise{number}": 5 + RANDOM.standard_normal((8, 8)) for number in range(40)}
        record_taps(folder, **{folder + name: value for name, value in noise.items()})
    assert table(status=2) == []
    assert "No tensor of B is like one of A" in diff(status=2)


def test_fingerprints_pair_and_say_what_they_cannot_show():
    record_runs(tap_as_port, spoil(1, "v", lambda v: v * np.float32(1.001)), mode=1, stats=True)
    rows = table(status=1)
    assert len(rows) == 16
    assert all(row["estimated"] and row["max_difference"] is None for row in rows)
    assert first_cause() == "layers.1.v"
    assert "Fingerprints show errors only" in diff(status=1)


def test_the_search_grows_in_proportion_to_the_runs(tmp_path):
    count_tries = runpy.run_path(str(ROOT / "benchmarks/pairing_scale.py"))["count_tries"]
    assert count_tries(tmp_path / "long", 400) < 4.4 * count_tries(tmp_path / "short", 100)
