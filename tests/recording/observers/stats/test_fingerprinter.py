"""`--stats` logs a fingerprint of all that a call produces, and leaves the program as it was."""

import numpy as np
import pytest

import optrace
from stats_support import capture, identity, logged_stats, rows, run
from support import cli, python, write

X = np.arange(6, dtype=np.float32)


def test_the_option_and_the_variable_in_both_modes():
    write("main.py", "import numpy, optrace; optrace.op('double')(lambda x: x * 2)(numpy.arange(3.0))")
    expected = "min 0 max 4 mean 2 norm 4.47214 nan 0 inf 0 hash"
    cli("run", "--stats", "main.py")
    assert expected in run("log")
    assert expected in python("main.py", GEN_CASE=3, GEN_CASE_STATS=1).stderr
    python("main.py", GEN_CASE=3, GEN_CASE_STATS=1, GEN_CASE_LOG="events.jsonl")
    assert expected in run("log", "events.jsonl")


def test_nothing_of_the_values_is_logged_unasked():
    with optrace.capture(1, dir="."):
        identity(X)
    assert "stats" not in rows("log")[0]


@pytest.mark.parametrize("size", [6, 1 << 19])
def test_an_input_that_is_written_without_a_hint_is_an_output(size):
    capture(".", optrace.op("fill")(lambda buffer: buffer.fill(3)), np.zeros(size, np.float32))
    assert logged_stats(".")[0]["buffer"]["mean"] == pytest.approx(3)


def test_returned_numbers_have_fingerprints():
    capture(".", optrace.op("summary")(lambda x: (x.sum(), {"largest": float(x.max())}, "text")), X)
    assert {name: found["max"] for name, found in logged_stats(".")[0].items()} == {"result[0]": 15, "result[1][0]": 5}


def test_only_the_named_rows_of_a_pool_are_read():
    @optrace.op(args=lambda pool, page: {"pool": optrace.Arg(role="inout", rows=[page])})
    def write_page(pool, page):
        pool[page] = page

    pool = np.full((100, 4), np.nan, np.float32)
    capture(".", lambda: [write_page(pool, page) for page in (3, 7)])
    assert [(stats["pool"]["mean"], stats["pool"]["nan"]) for stats in logged_stats(".")] == [(3, 0), (7, 0)]


def test_numpy_s_error_settings_do_not_lose_a_call():
    values = np.float32([1e-30, 1, 1e30])
    with np.errstate(all="raise"):
        capture(".", lambda: (identity(values), identity(values[:2])))
    assert [stats["value"]["max"] for stats in logged_stats(".")] == pytest.approx([1e30, 1])


def test_training_and_random_streams_are_unchanged(device):
    torch = pytest.importorskip("torch")

    def train():
        torch.manual_seed(0)
        np.random.seed(0)
        model = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.Dropout(), torch.nn.ReLU(True)).to(device)
        model(torch.randn(3, 4).to(device)).sum().backward()
        return model[0].weight.grad.tolist(), torch.rand(1).item(), np.random.random()

    with optrace.capture(1, dir="plain", hooks=["torch"]):
        expected = train()
    assert capture("stats", train, hooks=["torch"]) == expected
    assert [row["op"] for row in rows("log", "stats")] == [row["op"] for row in rows("log", "plain")]


def test_repeated_calls_have_fingerprints_of_their_own():
    torch = pytest.importorskip("torch")
    values = [1.0, 2.0, 3.0, 4.0, -1.0, 5.0, 6.0]
    x = torch.zeros(4)
    capture(".", lambda: [x.fill_(value).sqrt() for value in values], hooks=["torch"])
    filled, roots = logged_stats(".")[0::2], logged_stats(".")[1::2]
    assert [stats["self"]["max"] for stats in filled] == values
    assert [stats["result"]["max"] ** 2 for stats in roots] == pytest.approx([1, 2, 3, 4, 0, 5, 6])
    assert [stats["result"]["nan"] for stats in roots] == [0, 0, 0, 0, 4, 0, 0]


def test_only_a_few_numbers_leave_the_device(accelerator, monkeypatch):
    torch = pytest.importorskip("torch")
    values = torch.rand(600, 1000).to(accelerator)
    downloaded_sizes = []
    download = torch.Tensor.cpu
    monkeypatch.setattr(torch.Tensor, "cpu", lambda tensor: downloaded_sizes.append(tensor.numel()) or download(tensor))
    capture(".", lambda: (values * 2, (values + 1) / 0), hooks=["torch"])
    doubled, _, divided = [stats["result"] for stats in logged_stats(".")]
    assert (doubled["mean"], divided["inf"]) == (pytest.approx(1, rel=0.01), 600_000)
    assert 0 < max(downloaded_sizes) < 20


def test_a_device_s_fault_is_left_to_the_program(sim):
    torch = pytest.importorskip("torch")

    @optrace.op
    def overrun(x):
        result = x + 1
        torch.sim.fault()
        return result

    result = capture(".", overrun, torch.ones(4).to(sim))
    with pytest.raises(RuntimeError):
        result.cpu()
    assert rows("log")[0]["status"] == "unfinished"


def test_a_tensor_that_cannot_be_read_is_no_proof():
    torch = pytest.importorskip("torch")
    for folder in "ab":
        capture(folder, identity, torch.eye(2).to_sparse())
    assert "not known to agree" in run("diff", "a", "b", status=2)
    assert "could not be checked" in run("log", "a", "--nan", status=2)
