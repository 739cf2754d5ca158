"""Float32 results behind which matrices were multiplied in 16 bits."""

import runpy

import pytest

import optrace
from optrace import check
from repro_support import fails_until_fixed
from support import record, write
from verdict_support import record_aten, seeded, torch
from watch_support import kernels

F = torch.nn.functional
BFLOAT16 = torch.bfloat16


def block(x, up, down):
    return x + F.linear(F.gelu(F.linear(F.layer_norm(x, x.shape[-1:]), up)), down)


def block_cast_by_hand(dtype, activation=F.gelu, depth=None, factor=1.0):
    """Return a kernel that keeps each product's sums in float32, or else rounds them after every `depth` terms."""

    def linear(x, weight):
        x, weight = x.to(dtype), weight.to(dtype)
        if depth is None:
            return F.linear(x.float(), weight.float())
        return sum(map(F.linear, x.split(depth, -1), weight.split(depth, -1))).float()

    def kernel(x, up, down):
        with torch.autocast("cpu", enabled=False):
            return x + factor * linear(activation(linear(F.layer_norm(x, x.shape[-1:]), up)), down)

    return kernel


def block_case(dtype, needs_gradients=False):
    inputs = (seeded(48, 256), seeded(512, 256, seed=1) / 16, seeded(256, 512, seed=2) / 100)
    with torch.autocast("cpu", dtype):
        return record(block, *(tensor.requires_grad_(needs_gradients) for tensor in inputs))


@pytest.mark.parametrize("dtype", [BFLOAT16, torch.float16])
@pytest.mark.parametrize("reference", [block, None])
def test_a_function_under_autocast_may_round_in_other_places(dtype, reference):
    case = block_case(dtype, needs_gradients=True)
    assert check(case, block_cast_by_hand(dtype), ref=reference)
    assert check(case, block_cast_by_hand(torch.float32), ref=reference)


@pytest.mark.parametrize(
    "fault", [{"depth": 8}, {"factor": 1.02}, {"activation": lambda x: x * torch.sigmoid(1.702 * x)}], ids=list
)
def test_autocast_excuses_no_other_error(fault):
    assert check(block_case(BFLOAT16), block_cast_by_hand(BFLOAT16, **fault), ref=block).status == "fail"


def test_float16_autocast_does_not_excuse_bfloat16():
    assert check(block_case(torch.float16), block_cast_by_hand(BFLOAT16), ref=block).status == "fail"


def test_a_wrong_branch_under_autocast_fails_without_a_reference():
    assert check(block_case(BFLOAT16), block_cast_by_hand(BFLOAT16, factor=1.1)).status == "fail"


def test_a_function_that_multiplies_no_matrices_stays_in_float32_under_autocast():
    def scale_rows(x, scales):
        return x * scales.exp()

    with torch.autocast("cpu", BFLOAT16):
        case = record(scale_rows, seeded(64, 256), seeded(64, 1, seed=1))
    assert check(case, lambda x, scales: x * scales.exp().to(BFLOAT16), ref=scale_rows).status == "fail"


def test_a_repro_script_judges_under_autocast_as_replay_does():
    source = "import torch\ndef f(x, weight):\n    return x + {}\n"
    reference = runpy.run_path(write("reference.py", source.format("(x @ weight).tanh()")))["f"]
    with torch.autocast("cpu", BFLOAT16):
        case = record(reference, seeded(32, 128), seeded(128, 128, seed=1) / 8)
    right, wrong = source.format("(x @ weight).float().tanh()"), source.format("(x @ weight).tanh() * 1.03")
    assert "fail" in fails_until_fixed(case, wrong, right, "--ref", "reference.py").lower()


def logsumexp_of_scores(query, key):
    return (query.float() @ key.float().T / 128**0.5).logsumexp(-1)


def with_scaled_query(query, key):
    return ((query / 128**0.5).float() @ key.float().T).logsumexp(-1)


@pytest.mark.parametrize("dtype", [BFLOAT16, torch.float16])
def test_a_float32_result_may_have_the_error_of_16_bit_factors(dtype):
    case = record(logsumexp_of_scores, 3 * seeded(72, 128, dtype=dtype), seeded(200, 128, seed=1, dtype=dtype))
    assert check(case, with_scaled_query, ref=logsumexp_of_scores)
    assert "16 bits of the inputs" in check(case, with_scaled_query).notes[0]
    assert not check(case, lambda query, key: with_scaled_query(query, key[:-16]), ref=logsumexp_of_scores)


def test_the_logsumexp_of_the_builtin_attention_may_come_from_rounded_scores():
    def unfused(query, key, value):
        scores = query @ key.mT / 8
        return scores.softmax(-1) @ value, scores.float().logsumexp(-1)

    op = "aten._scaled_dot_product_flash_attention_for_cpu"
    case = record_aten(op, lambda: F.scaled_dot_product_attention(*2 * seeded(3, 1, 4, 32, 64, dtype=BFLOAT16)))
    assert check(case, unfused)


def test_a_float32_matmul_may_round_its_factors_but_not_its_result():
    def project(x, weight):
        return x.float() @ weight

    case = record(project, seeded(64, 256, dtype=BFLOAT16), seeded(256, 64, seed=1))
    assert check(case, lambda x, weight: project(x, weight.to(BFLOAT16).float()), ref=project)
    assert not check(case, lambda x, weight: project(x, weight).to(BFLOAT16).float(), ref=project)


def test_a_state_may_be_added_up_by_a_16_bit_matmul():
    def recurrent(keys, values):
        state = 0
        for key, value in zip(keys.float(), values.float(), strict=True):
            state = 0.95 * state + key[:, None] * value
        return state

    def in_one_chunk(keys, values):
        decays = 0.95 ** torch.arange(len(keys)).flip(0)[:, None]
        return (keys * decays).to(keys.dtype).float().T @ values.float()

    case = record(recurrent, *seeded(2, 64, 64, dtype=BFLOAT16))
    assert check(case, in_one_chunk, ref=recurrent)
    assert not check(case, lambda keys, values: in_one_chunk(keys[1:], values[1:]), ref=recurrent)


def test_a_float32_statistic_of_16_bit_inputs_is_held_to_float32():
    def inverse_deviation(x, correction=0):
        return x.float().var(-1, correction=correction).rsqrt()

    case = record(inverse_deviation, seeded(64, 768, dtype=BFLOAT16))
    assert not check(case, lambda x: inverse_deviation(x, correction=1), ref=inverse_deviation)


@pytest.mark.parametrize("rows", [1, 4])
def test_large_16_bit_logits_excuse_no_error_in_a_float32_loss(rows):
    def loss(logits):
        return logits.float().logsumexp(-1) - logits[:, 0].float()

    case = record(loss, (30 + 3 * seeded(rows, 4096)).to(BFLOAT16))
    assert not check(case, lambda logits: loss(logits) * 1.01, ref=loss)


def test_simulating_a_backward_pass_on_a_device_leaves_the_process_alive(sim):
    def gated(x):
        return x * x.sigmoid()

    case = record(gated, seeded(16, 64, dtype=BFLOAT16).to(sim).requires_grad_())
    verdict = check(case, lambda x: x * (0.9 * x.sigmoid() + 0.1 * x.sigmoid().detach()), ref=gated)
    assert (verdict.status, verdict.is_in_backward) == ("fail", True)


def test_watch_passes_a_right_kernel_under_autocast():
    op = optrace.op("block")(block)
    with optrace.watch(kernels("block", block_cast_by_hand(BFLOAT16))) as results, torch.autocast("cpu", BFLOAT16):
        op(seeded(48, 256), seeded(512, 256, seed=1) / 16, seeded(256, 512, seed=2) / 100)
    assert results.counts == {"pass": 1}


def rounded_linear(x, weight, bias=0):
    return (x.to(BFLOAT16).float() @ weight.to(BFLOAT16).float().T + bias).to(x.dtype)


def test_a_16_bit_bias_is_no_reason_to_round_the_factors():
    def linear(x, weight, bias):
        return F.linear(x, weight, bias.to(x.dtype))

    case = record(linear, seeded(32, 64), seeded(48, 64, seed=1), seeded(48, dtype=BFLOAT16))
    assert not check(case, rounded_linear, ref=linear)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_autocast_does_not_cover_what_the_op_keeps_out_of_it(dtype):
    def router(x, weight):
        with torch.autocast("cpu", enabled=False):
            return F.linear(x, weight)

    with torch.autocast("cpu", BFLOAT16):
        case = record(router, seeded(32, 64, dtype=dtype), seeded(48, 64, seed=1, dtype=dtype))
    assert not check(case, rounded_linear, ref=router)


def test_rounded_factors_excuse_no_common_factor():
    def scores(query, key):
        return query.float() @ key.float().T

    case = record(scores, *seeded(2, 64, 96, dtype=BFLOAT16))
    assert "too large on average" in check(case, lambda query, key: scores(query, key) * 1.004, ref=scores).reason


def test_log_probabilities_of_16_bit_logits_must_count_the_whole_vocabulary():
    def top_log_probabilities(logits, vocabulary=4096):
        logits = logits.float()
        return logits.topk(20).values - logits[:, :vocabulary].logsumexp(-1, keepdim=True)

    case = record(top_log_probabilities, (2 * seeded(4, 4096)).to(BFLOAT16))
    assert not check(case, lambda logits: top_log_probabilities(logits, 4000), ref=top_log_probabilities)


def test_a_small_failure_under_autocast_names_the_reference_if_the_weights_are_no_arguments():
    weight = seeded(256, 256, seed=1) / 16

    def block(x):
        return x + F.linear(x, weight)

    def in_float32(x):
        with torch.autocast("cpu", enabled=False):
            return block(x)

    with torch.autocast("cpu", BFLOAT16):
        case = record(block, seeded(64, 256))
    assert "pass --ref" in check(case, in_float32).reason
    assert check(case, in_float32, ref=block)
    assert "pass --ref" not in check(case, lambda x: -block(x)).reason


def test_the_float32_state_of_a_scan_may_not_be_kept_in_16_bits():
    def scan(keys, values, state_dtype=torch.float32):
        state = torch.zeros(64, 64)
        for key, value in zip(keys.float(), values.float(), strict=True):
            state = (0.98 * state + key[:, None] * value).to(state_dtype).to(key.dtype)
        return state

    case = record(scan, *seeded(2, 128, 64, dtype=BFLOAT16))
    assert not check(case, lambda keys, values: scan(keys, values, BFLOAT16), ref=scan)
