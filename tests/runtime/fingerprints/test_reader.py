"""A fingerprint has the right numbers, and is the same in every framework, dtype, layout and device."""

import ml_dtypes
import numpy as np
import pytest

from stats_support import fingerprints, logged_stats
from support import python

SHAPES = [(3, 5), (30, 701), (300, 701)]  # Each is reduced by another method.


def normal(shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def with_gaps(values):
    values = values.copy()
    values[0, :3] = [np.nan, np.inf, -np.inf]
    values[1, :2] = np.finfo(np.float32).min
    return values


def assert_alike(found, expected, tolerance=2e-5):
    assert (found["hash"], found["nan"], found["inf"]) == (expected["hash"], expected["nan"], expected["inf"])
    for name in ("min", "max", "norm"):
        assert found[name] == pytest.approx(expected[name], rel=tolerance)
    difference = np.subtract(found["projections"], expected["projections"])
    assert np.linalg.norm(difference) <= tolerance * np.linalg.norm(expected["projections"])


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("scale", [1, 1e-30, 1e30])
def test_the_numbers_are_those_of_the_finite_values(shape, scale):
    plain = (np.abs(normal(shape)) + 1) * np.float32(scale)
    spoiled = plain.copy()
    spoiled[0, :4] = [np.nan, np.inf, -np.inf, np.nan]
    for values, found in zip((plain, spoiled), fingerprints(plain, spoiled), strict=True):
        finite = values[np.isfinite(values)].astype(float)
        expected = [finite.min(), finite.max(), finite.mean(), np.linalg.norm(finite)]
        assert [found[name] for name in ("min", "max", "mean", "norm")] == pytest.approx(expected, rel=1e-5, abs=0)
        assert (found["nan"], found["inf"]) == (np.isnan(values).sum(), np.isinf(values).sum())


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64, np.complex64, np.int64])
def test_the_hash_sees_order_sign_and_the_last_bit(shape, dtype):
    values = (normal(shape) * 100).astype(dtype)
    two_signs = values.copy()
    two_signs[0, :2] *= -1
    last_bit = values.copy()
    last_bit.view(np.uint8)[-1, -values.itemsize] ^= 1
    variants = [values, -values, values[::-1], values.T.copy(), two_signs, last_bit]
    assert len({found["hash"] for found in fingerprints(*variants)}) == len(variants)


@pytest.mark.parametrize("shape", SHAPES)
def test_layout_shape_and_dtype_do_not_matter(shape):
    narrow = normal(shape).astype(ml_dtypes.bfloat16)
    values = narrow.astype(np.float32)
    stepped = np.repeat(values, 2, axis=1)[:, ::2]
    others = [narrow, np.asfortranarray(values), stepped, values.ravel(), values.astype(">f4")]
    expected, wide, *found = fingerprints(values, values.astype(np.float64), *others)
    for fingerprint in found:
        assert_alike(fingerprint, expected)
    assert_alike(wide | {"hash": expected["hash"]}, expected)


@pytest.mark.parametrize("shape", SHAPES)
def test_projections_estimate_the_error_even_beside_a_mask(shape):
    values = with_gaps(normal(shape))
    error = normal(shape, seed=1) * np.float32(1e-3)
    error[:2] = 0
    before, after = fingerprints(values, values + error)
    estimate = np.linalg.norm(np.subtract(before["projections"], after["projections"])) / np.sqrt(8)
    assert 0.5 < estimate / np.linalg.norm(error) < 2


def test_pytorch_agrees_with_numpy(device):
    torch = pytest.importorskip("torch")
    for values in (
        normal((3, 5)),
        with_gaps(normal((30, 701))),
        np.arange(-5, 5000),
        normal((4, 4)) * 1j,
        normal(9) > 0,
    ):
        tensor = torch.tensor(values, device=device)
        transposed = torch.tensor(values.T.copy(), device=device).t()
        expected, *found = fingerprints(values.conj(), tensor.conj(), transposed.conj())
        for fingerprint in found:
            assert_alike(fingerprint, expected)


def test_jax_agrees_with_numpy_on_one_device_and_on_two():
    pytest.importorskip("jax")
    program = """if True:
        import jax, numpy as np, optrace
        values = np.random.default_rng(0).standard_normal((30, 700), np.float32)
        values[3, 4] = np.nan
        sharded = jax.device_put(values, jax.NamedSharding(jax.make_mesh((2,), ("x",)), jax.P("x")))
        for array in (values, jax.numpy.asarray(values), sharded):
            optrace.op("identity")(lambda value: value)(array)
    """
    python("-c", program, GEN_CASE=1, GEN_CASE_STATS=1, XLA_FLAGS="--xla_force_host_platform_device_count=2")
    expected, *found = [stats["value"] for stats in logged_stats(".")]
    assert len(found) == 2
    for fingerprint in found:
        assert_alike(fingerprint, expected)


def several_kinds_of(values):
    with_minus_inf = values.copy()
    with_minus_inf[1::3] = -np.inf
    extreme_bits = np.full_like(values, -1e-40)  # Its bits make the hash's sums as large as they can be.
    extreme_bits[0] = 1
    return [values, -np.abs(values), with_minus_inf, extreme_bits, (values * 1000).astype(np.int32), values > 0]


@pytest.mark.parametrize("count", [1, 2, 768, 4084, 4085, 65344, 65345, 200_000])
def test_a_device_gives_what_the_host_gives_at_any_length(accelerator, count):
    torch = pytest.importorskip("torch")
    tensors = [torch.from_numpy(values) for values in several_kinds_of(normal(count))]
    found = fingerprints(*tensors, *(tensor.to(accelerator) for tensor in tensors))
    for on_host, on_device in zip(found[: len(tensors)], found[len(tensors) :], strict=True):
        assert_alike(on_host, on_device)
        assert on_host["mean"] == pytest.approx(on_device["mean"], abs=1e-5 * on_device["norm"])


def test_the_hash_sees_a_swap_and_two_signs_in_any_two_places_a_whole_number_of_rows_apart():
    values = normal(70 * 1021)
    variants = [values]
    for other in range(1021, values.size, 1021):
        swapped, negated = values.copy(), values.copy()
        swapped[[0, other]] = values[[other, 0]]
        negated[[0, other]] *= -1
        variants += [swapped, negated]
    assert len({found["hash"] for found in fingerprints(*variants)}) == len(variants)


@pytest.mark.parametrize("shape", SHAPES)
def test_numpy_errors_that_the_program_asks_for_lose_no_fingerprint(shape):
    values = normal(shape) * np.float32(1e-30)
    values[0, 0] = 1
    with np.errstate(all="raise"):
        (found,) = fingerprints(values)
    assert found["norm"] == 1
