from collections import OrderedDict

import numpy as np
import pytest

import optrace
from pairing_support import RANDOM, diff, first_cause, record_runs, record_taps, spoil, table, tap_as_port

torch = pytest.importorskip("torch")

FAULTS = {
    "noise": lambda x: RANDOM.standard_normal(x.shape, np.float32),
    "zeros": np.zeros_like,
    "NaN": lambda x: x * np.nan,
    "sign": np.negative,
    "slightly off": lambda x: x + np.float32(1e-4),
    "last row lost": lambda x: x * (np.arange(6) < 5)[:, None],
}


@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.parametrize("layer", [0, 3])
def test_a_wrong_tensor_is_blamed_however_unlike_its_partner_it_is(fault, layer):
    record_runs(tap_as_port, spoil(layer, "out", FAULTS[fault]))
    assert first_cause() == f"layers.{layer}.out"


@pytest.mark.parametrize("fault", FAULTS)
def test_a_wrong_tap_that_does_not_reach_the_last_result(fault):
    change = spoil(1, "k", FAULTS[fault])
    record_runs(lambda layer, name, value: tap_as_port(layer, name, change(layer, name, value)))
    assert first_cause() == "layers.1.k"


def test_a_tap_that_repeats_the_layer_before_is_not_paired_with_that_layer():
    outputs = []

    def note(layer, name, value):
        if name == "out":
            outputs.append(value)
        tap_as_port(layer, name, outputs[1] if (layer, name) == (2, "out") else value)

    record_runs(note)
    assert first_cause() == "layers.2.out"


def test_a_tap_that_the_original_lacks_is_named_and_not_blamed():
    def note(layer, name, value):
        tap_as_port(layer, name, value)
        if name == "q":
            optrace.tap(f"rotated{layer}", value + np.roll(value, 1, -1) / 4)

    record_runs(note)
    assert "Taps of B with no partner: rotated0, rotated1" in diff(status=2)
    assert len(table("--ops=-rotated*", status=0)) == 16


def test_last_results_must_be_among_the_pairs():
    x = RANDOM.standard_normal((8, 8))
    with optrace.capture(2, dir="a"):
        optrace.op("total")(lambda x: x.sum(0))(x)
    record_taps("b", given=x)
    assert "The last result of A has no partner: total." in diff(status=2)


def test_a_wrong_head_is_not_taken_for_padding():
    def note(layer, name, value):
        heads = value.reshape(6, 4, 8).transpose(1, 0, 2).copy()
        if (layer, name) == (1, "k"):
            heads[3] *= -1
        tap_as_port(layer, name, heads)

    record_runs(note)
    assert first_cause() == "layers.1.k"


@pytest.mark.parametrize(("is_embedding_tapped", "module"), [(True, "embedding"), (False, "layers.0")])
def test_a_gross_fault_before_the_first_tap(is_embedding_tapped, module):
    torch.manual_seed(0)
    layers = torch.nn.Sequential(*(torch.nn.Linear(32, 32, bias=False) for _ in range(4)))
    model = torch.nn.Sequential(OrderedDict(embedding=torch.nn.Embedding(20, 32), layers=layers))
    tokens = torch.arange(6)
    with optrace.capture(2, dir="a", hooks=["modules"]):
        model(tokens)
    with optrace.capture(2, dir="b"):
        x = model.embedding(tokens + 7)
        if is_embedding_tapped:
            optrace.tap("start", x)
        for layer in layers:
            x = optrace.tap("stream", layer(x))
    assert first_cause() == module
    assert "Give both runs the same inputs and weights" in diff(status=1)
