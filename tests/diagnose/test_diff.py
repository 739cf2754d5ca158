"""`optrace diff` names the calls that cause a difference, and no others."""

import os
import threading
from pathlib import Path

import numpy as np
import pytest

import optrace
from support import cli, python, rows, write

ORIGINS = ("cause", "inputs", "random", "unexplained")
WEIGHTS = np.random.default_rng(0).standard_normal((6, 32, 32)) / 6
START = np.random.default_rng(1).standard_normal((8, 32))


def network(faults=None, extra=(), dtype=np.float32, start=START):
    """Six layers. `faults` changes the products of some, and `extra` names those that make one more."""

    @optrace.op
    def matmul(x, w):
        return (faults or {}).get(layer, np.asarray)(x @ w)

    x, tanh = start.astype(dtype), optrace.op("tanh")(lambda x: np.tanh(x))
    for layer, w in enumerate(WEIGHTS.astype(dtype)):
        if layer in extra:
            matmul(x * 3, w.T)
        x = tanh(matmul(x, w))


def capture(folder, program, *args, mode=2, **kwargs):
    with optrace.capture(mode, dir=folder):
        program(*args, **kwargs)


def called(function, *args, **kwargs):
    return lambda: optrace.op("f")(function)(*args, **kwargs)


def found(*args, status=1):
    return [(row["status"], row["op"]) for row in rows("diff", "a", "b", *args, status=status)]


def blamed(*args):
    return [row for row in rows("diff", "a", "b", *args, status=1) if row["status"] in ORIGINS]


def layer_of(step):
    ((_, weight), _) = optrace.load(step["path"])[0].arguments()
    return next(i for i, w in enumerate(WEIGHTS) if np.array_equal(w.astype(weight.dtype), weight))


def stale(y):
    y[3, 5] = 0
    return y


def test_equal_runs_agree():
    capture("a", network)
    capture("b", network)
    assert cli("diff", "a", "b").stdout.endswith("12 calls: 12 identical.\nThe runs agree.\n")
    assert rows("diff", "a", "b") == []


@pytest.mark.parametrize("fault", [stale, lambda y: y * 1.001, lambda y: np.where(y > 1, np.nan, y)])
def test_the_cause_is_told_from_the_calls_that_inherit_it(fault):
    capture("a", network)
    capture("b", network, {3: fault})
    first, *others = rows("diff", "a", "b", status=1)
    assert (first["status"], layer_of(first["a"]), layer_of(first["b"])) == ("cause", 3, 3)
    assert first["site"].startswith(f"{__file__}:")
    assert [row["status"] for row in others] == ["inherited"] * 5


def test_the_text_names_the_call_and_its_cases():
    capture("a", network)
    capture("b", network, {3: stale})
    text, (row,) = cli("diff", "a", "b", status=1).stdout, blamed()
    assert f"The runs part at matmul #{row['b']['call']} at {row['site']}" in text
    assert f"A: {row['a']['path']}\n  B: {row['b']['path']}" in text
    assert "worst at [3, 5]" in text
    assert "12 calls: 6 identical, 1 causing a difference, 5 inheriting a difference." in text


def test_independent_faults_are_all_named():
    def program(wrong):
        for name in ("first", "sound", "last"):
            optrace.op(name)(adding(name in wrong))(START)

    capture("a", program, ())
    capture("b", program, ("first", "last"))
    assert found() == [("cause", "first"), ("cause", "last")]


def adding(error):
    return lambda x: x + error


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize(("ours", "theirs"), [((), (1,)), ((0, 5), ()), ((4,), (1, 2))])
def test_extra_calls_of_the_same_op_and_shape_do_not_shift_the_rest(ours, theirs, dtype):
    capture("a", network, extra=ours)
    capture("b", network, {3: stale}, extra=theirs, dtype=dtype)
    lines = rows("diff", "a", "b", status=1)
    (cause,) = [row for row in lines if row["status"] in ORIGINS]
    assert (layer_of(cause["a"]), layer_of(cause["b"])) == (3, 3)
    statuses = [row["status"] for row in lines]
    assert (statuses.count("only_a"), statuses.count("only_b")) == (len(ours), len(theirs))


def test_an_extra_call_alone_is_a_difference():
    capture("a", network)
    capture("b", network, extra=(2,))
    assert "Only in B:\n  matmul #" in cli("diff", "a", "b", status=1).stdout
    assert rows("diff", "a", "b", "--ops", "tanh") == []


def test_a_port_to_half_precision_is_blamed_only_for_its_fault():
    capture("a", network)
    capture("b", network, {4: stale}, dtype=np.float16)
    assert [layer_of(row["b"]) for row in blamed()] == [4]


def test_drift_blames_nothing_and_names_the_call_that_adds_most():
    def program(x):
        for name, power in (("gentle", 1), ("steep", 7), ("mild", 1.1)):
            x = optrace.op(name)(lambda x, power: np.abs(x) ** power)(x, power)

    capture("a", program, START)
    capture("b", program, START * (1 + 1e-9))
    assert blamed("--criteria", "diff1=2e-9") == []
    assert "The error grows most at steep #" in cli("diff", "a", "b", "--criteria", "diff1=2e-9", status=1).stdout


def test_an_overflow_in_a_narrower_dtype_is_called_one():
    capture("a", called(np.square, np.float32([300, 2])))
    with np.errstate(over="ignore"):
        capture("b", called(np.square, np.float16([300, 2])))
    assert [row["reason"] for row in blamed()] == ["result: 0 of 2 elements are NaN or Inf in A, and 1 in B"]


def test_an_op_folder_stands_for_that_op():
    capture("a", network)
    capture("b", network, {5: stale})
    assert [row["op"] for row in rows("diff", "a/gen_case/tanh", "b/gen_case/tanh", status=1)] == ["tanh"]


def test_rounding_passes_unless_the_criteria_are_exact():
    capture("a", called(lambda x: x, START))
    capture("b", called(lambda x: np.nextafter(x, 9), START))
    assert "1 within rounding" in cli("diff", "a", "b").stdout
    assert found("--criteria", "exact") == [("cause", "f")]


def test_other_inputs_are_not_the_fault_of_the_op():
    capture("a", network)
    capture("b", network, start=-START)
    assert found() == [("inputs", "matmul"), *[("inherited", op) for op in ("tanh", "matmul") * 6][:11]]


@pytest.mark.parametrize(
    ("ours", "theirs", "reason"),
    [
        ({"scale": 2}, {"scale": 3}, "scale: 2 in A, 3 in B"),
        ({"how": "sum"}, {"how": "mean"}, "how: 'sum' in A, 'mean' in B"),
        ({"bias": None}, {"bias": START}, "bias: None in A, float64[8, 32] in B"),
        ({}, {"scale": 3}, "scale: 1 in A, 3 in B"),
    ],
)
def test_plain_arguments_are_inputs_too(ours, theirs, reason):
    for folder, options in (("a", ours), ("b", theirs)):
        capture(folder, called(lambda x, scale=1, how="", bias=None: x, START, **options))
    assert [(row["status"], row["reason"]) for row in blamed()] == [("inputs", reason)]


def test_a_result_of_another_shape_or_length():
    capture("a", called(lambda x: (x, x), START))
    capture("b", called(lambda x: (x.T,), START))
    assert found() == [("cause", "f")]


def test_a_result_that_is_missing():
    capture("a", called(lambda x: x + 1, START))
    capture("b", called(lambda x: None, START))
    assert found() == [("cause", "f")]


def test_an_input_that_only_one_run_changes():
    capture("a", called(lambda x: x.fill(0), START.copy()))
    capture("b", called(lambda x: None, START.copy()))
    assert found() == [("cause", "f")]


def test_large_integers_that_differ_by_one():
    capture("a", called(adding(0), np.array([2**62, 7])))
    capture("b", called(adding(np.array([1, 0])), np.array([2**62, 7])))
    assert found() == [("cause", "f")]


def test_a_random_op_is_called_random():
    for folder in "ab":
        capture(folder, optrace.op("draw", random=True)(adding(ord(folder))), START)
    assert found() == [("random", "draw")]


def test_the_innermost_call_is_blamed():
    for folder in "ab":
        with optrace.capture(2, dir=folder, ops="outer;inner"):
            optrace.op("outer")(optrace.op("inner")(adding(ord(folder))).__call__)(START)
    assert found() == [("cause", "inner"), ("inherited", "outer")]


@pytest.mark.parametrize("modes", [(1, 1), (2, 1)])
def test_values_that_were_not_kept_are_never_equal(modes):
    for folder, mode in zip("ab", modes, strict=True):
        capture(folder, network, mode=mode)
    assert {status for status, _ in found(status=2)} == {"unknown"}
    assert "not known to agree: 12 calls could not be compared" in cli("diff", "a", "b", status=2).stdout


@pytest.mark.parametrize("damage", [Path.unlink, lambda path: path.write_text("{")])
def test_a_lost_case_is_unknown_and_stops_nothing(damage):
    capture("a", network)
    capture("b", network)
    damage(optrace.load("b", ops="tanh")[0].path)
    assert found(status=2) == [("unknown", "tanh")]


def test_threads_are_lined_up_whichever_runs_first():
    def program(order, faults):
        for sign in order:
            options = {"faults": faults if sign < 0 else None, "start": sign * START}
            thread = threading.Thread(target=capture, args=(folder, network), kwargs=options)
            thread.start()
            thread.join()
            capture(folder, called(adding(1), START))

    folder = "a"
    program((1, -1), None)
    folder = "b"
    program((-1, 1), {2: stale})
    assert found() == [("cause", "matmul"), *[("inherited", op) for op in ("tanh", "matmul") * 4][:7]]


PROGRAM = """
    import os
    import numpy as np
    import optrace

    @optrace.op
    def double(x):
        exec(os.environ.get("FAULT", ""))
        return x * int(os.environ.get("FACTOR", 2))

    double(double(np.arange(4.0) + int(os.environ.get("RANK", 0))))
"""


def test_each_rank_is_compared_with_its_own():
    write("program.py", PROGRAM)
    for folder, ranks in (("a", (0, 1)), ("b", (1, 0))):
        for rank in ranks:
            factor = 3 if (folder, rank) == ("b", 1) else 2
            python("program.py", GEN_CASE=2, GEN_CASE_DIR=folder, GEN_CASE_RUN=folder, RANK=rank, FACTOR=factor)
    lines = rows("diff", "a", "b", status=1)
    assert [(row["status"], row["rank"]) for row in lines] == [("cause", 1), ("inherited", 1)]


@pytest.mark.parametrize(("fault", "words"), [("1 / 0", "raised ZeroDivisionError"), ("os._exit(9)", "never finished")])
def test_a_call_that_did_not_return(fault, words):
    python(write("program.py", PROGRAM), GEN_CASE=2, GEN_CASE_DIR="a")
    python("program.py", GEN_CASE=2, GEN_CASE_DIR="b", FAULT=fault, check=False)
    cause, missing = rows("diff", "a", "b", status=1)
    assert (cause["status"], missing["status"]) == ("cause", "only_a")
    assert f"in A it returned; in B it {words}" in cause["reason"]


def test_runs_in_one_folder():
    python(write("program.py", PROGRAM), GEN_CASE=2, GEN_CASE_RUN="first")
    assert "only one run" in cli("diff", ".", status=2).stderr
    python("program.py", GEN_CASE=2, GEN_CASE_RUN="second")
    python("program.py", GEN_CASE=2, GEN_CASE_RUN="third", FACTOR=3)
    assert cli("diff", ".", status=1).stdout.startswith("A: run second in gen_case, 2 calls\nB: run third")
    cli("diff", ".", "--run", "first", "--run", "second")
    assert "first" in cli("diff", ".", "--run", "frist", status=2).stderr


def test_what_cannot_be_compared_is_named():
    capture("a", network)
    os.mkdir("empty")
    assert "empty: there is no call log" in cli("diff", "a", "empty", status=2).stderr
    assert "b: no such file" in cli("diff", "a", "b", status=2).stderr
    capture("b", network)
    assert "no call matches 'conv'" in cli("diff", "a", "b", "--ops", "conv", status=2).stderr


def test_a_torch_call_is_named_with_its_module():
    torch = pytest.importorskip("torch")
    torch.manual_seed(0)
    model = torch.nn.Sequential(*(layer for _ in range(3) for layer in (torch.nn.Linear(8, 8), torch.nn.Tanh())))
    x = torch.randn(4, 8)
    for folder in "ab":
        with torch.no_grad(), optrace.capture(2, dir=folder, hooks=["torch"]):
            model(x)
        model[2].bias.data[0] += 1
    assert [(row["status"], row["op"], row["module"]) for row in blamed()] == [("inputs", "aten.addmm.default", "2")]
