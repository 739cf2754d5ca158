"""The precision in which JAX multiplies float32 matrices on a GPU or a TPU reaches the judge."""

import json

import numpy as np
import pytest

import optrace
from support import record

jax = pytest.importorskip("jax")


def rounded(array, mantissa_bits):
    return jax.lax.reduce_precision(array, exponent_bits=8, mantissa_bits=mantissa_bits)


def product_with_rounding(mantissa_bits):
    return lambda a, b: jax.numpy.dot(rounded(a, mantissa_bits), rounded(b, mantissa_bits), precision="highest")


def as_if_recorded_on(device, case):
    fields = json.loads(case.path.read_text())
    for tensor in fields["tensors"].values():
        tensor["device"] = device
    case.path.write_text(json.dumps(fields))
    (relabelled,) = optrace.load(case.path)
    return relabelled


TF32, BFLOAT16 = 10, 7  # their mantissas' bits


@pytest.mark.parametrize(
    ("device", "precision", "mantissa_bits", "status"),
    [
        ("gpu:0", None, TF32, "pass"),
        ("gpu:0", "high", TF32, "pass"),
        ("gpu:0", None, 4, "fail"),
        ("gpu:0", "highest", TF32, "fail"),
        ("gpu:0", "BF16_BF16_F32", BFLOAT16, "pass"),
        ("tpu:0", None, BFLOAT16, "pass"),
        ("tpu:0", "float32", BFLOAT16, "fail"),
        ("cpu", None, TF32, "fail"),
    ],
)
def test_rounded_operands_are_allowed_only_where_jax_may_round_them(device, precision, mantissa_bits, status):
    a, b = map(jax.numpy.asarray, np.random.default_rng(0).standard_normal((2, 64, 64), np.float32))
    with jax.default_matmul_precision(precision):
        case = as_if_recorded_on(device, record(product_with_rounding(mantissa_bits), a, b))
    assert optrace.check(case, product_with_rounding(23), device="cpu").status == status


def test_an_op_without_a_product_gets_no_allowance():
    x = jax.numpy.linspace(1, 2, 4096).reshape(64, 64)
    case = as_if_recorded_on("gpu:0", record(lambda x: rounded(x, TF32) * 2, x))
    assert optrace.check(case, lambda x: x * 2, device="cpu").status == "fail"
