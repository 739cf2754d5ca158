"""Where a result in float64 comes from, and when it is computed."""

import json
from pathlib import Path

import pytest

import optrace
from optrace import check
from support import cli, python, record, rows, write
from verdict_support import in_dtype, matmul_with_rounded_sums, record_aten, seeded, torch, with_dead_channel

ROUNDED_SUMS = """
import optrace

@optrace.implements("aten.mm")
def mm(left, right):
    total = 0
    for start in range(0, left.shape[1], 32):
        total = (total + left[:, start : start + 32].float() @ right[start : start + 32].float()).bfloat16()
    return total
"""


def record_matmul():
    left, right = seeded(24, 512, dtype=torch.bfloat16), seeded(512, 48, seed=1, dtype=torch.bfloat16)
    return record_aten("aten.mm", lambda: left @ right)


def test_pytorchs_own_gelu_passes_against_float64():
    case = record_aten("aten.gelu", lambda: torch.nn.functional.gelu(with_dead_channel()))
    assert check(case, ref="float64")
    assert check(case, ref=lambda x: torch.nn.functional.gelu(x.double()))
    assert not check(case, lambda x: torch.nn.functional.gelu(x, approximate="tanh"), ref="float64")


def test_a_reference_in_float64_takes_the_noise_from_the_recording():
    def variance(x):
        return (x * x).mean(1) - x.mean(1) ** 2

    case = record(variance, 30 + seeded(200, 256))
    assert check(case, lambda x: variance(x.roll(77, 1)), ref=lambda x: x.double().var(1, correction=0))
    assert not check(case, lambda x: x.var(1), ref=lambda x: x.double().var(1, correction=0))


def test_a_faulty_recording_does_not_excuse_its_own_function():
    inputs = seeded(24, 512, dtype=torch.bfloat16), seeded(512, 48, seed=1, dtype=torch.bfloat16)
    case = record(matmul_with_rounded_sums, *inputs)
    assert check(case, matmul_with_rounded_sums)
    assert not check(case, matmul_with_rounded_sums, ref=lambda left, right: left.double() @ right.double())


def test_a_result_within_one_step_needs_no_run_in_float64():
    dtypes = []

    def reference(x):
        dtypes.append(x.dtype)
        return x.exp()

    case = record(lambda x: x.exp(), seeded(32, 64, dtype=torch.bfloat16))
    assert check(case, in_dtype(torch.float32, lambda x: x.exp() * (1 + 1e-3 * seeded(32, 64, seed=1))), ref=reference)
    assert dtypes == [torch.bfloat16]


def test_only_a_failure_that_rounding_could_explain_names_the_flag():
    case = record(lambda x: x - x.mean(1, True), 1000 + seeded(16, 64))
    assert "pass --ref" in check(case, lambda x: x - x.double().mean(1, True).float() + 1e-4 * seeded(16, 1)).reason
    assert "--ref" not in check(case, lambda x: x - x.mean(0)).reason


def test_float64_stands_beside_other_references():
    record_matmul()
    with optrace.capture(2):
        optrace.op("double")(lambda x: 2 * x)(seeded(4))
    write("reference.py", "def double(x):\n    return x + x\n")
    write("kernels.py", f"{ROUNDED_SUMS}\ndef double(x):\n    return 2 * x\n")
    verdicts = rows("replay", "gen_case", "--impl=kernels.py", "--ref=float64", "--ref=reference.py", status=1)
    assert {row["op"]: row["status"] for row in verdicts} == {"aten.mm.default": "fail", "double": "pass"}


def test_a_script_judges_by_the_same_evidence():
    case = record_matmul()
    write("kernels.py", ROUNDED_SUMS)
    cli("repro", case.path, "--impl=kernels.py", "-o", "scripts")
    (script,) = Path("scripts").glob("*.py")
    done = python(script, "--json", check=False)
    reason = json.loads(done.stdout)["reason"]
    assert reason == check(case, matmul_with_rounded_sums).reason
    assert "times the trusted result's" in reason


def test_no_other_name_is_a_reference():
    with pytest.raises(optrace.UsageError, match="float64"):
        check(record_matmul(), ref="float32")


def test_a_sum_that_cancels_passes_against_float64():
    values = seeded(256, 32)
    case = record_aten("aten.sum", lambda: (values - values.mean(0)).sum(0))
    assert check(case, ref="float64")
    assert not check(case, lambda x, axes: x[1:].sum(axes), ref="float64")


@pytest.mark.parametrize("view", [lambda x: x[:], lambda x: x.view(64)])
def test_the_run_in_float64_keeps_a_read_input_in_the_memory_of_a_written_one(view):
    x = seeded(80)[16:]
    case = record_aten("aten.addcdiv_", lambda: x.addcdiv_(view(x), 2 + seeded(64, seed=1).abs()))
    assert check(case, ref="float64")
    assert not check(case, lambda x, top, bottom: x.addcdiv_(top, bottom, value=1.01), ref="float64")


def test_a_written_input_that_is_called_result_is_not_taken_for_the_result():
    def accumulate(result, x):
        result += x
        return 100 * x.sin()

    def returns_the_sum(result, x):
        return result.add_(x).clone()

    assert check(record(accumulate, *seeded(2, 32, 64)), returns_the_sum, ref=accumulate).status == "fail"
