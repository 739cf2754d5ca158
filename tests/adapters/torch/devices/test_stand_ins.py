"""A recording of ATen ops replays on another kind of device, though some ops and conventions belong to one kind."""

import contextlib
import json
from pathlib import Path

import pytest

import optrace
from optrace import check

torch = pytest.importorskip("torch")
aten, F = torch.ops.aten, torch.nn.functional


def recorded(program, ops=None, mode=2, folder="."):
    torch.manual_seed(0)
    with optrace.capture(mode, dir=folder, hooks=["torch"], ops=ops):
        program()
    return optrace.load(folder)


def attempted(op, *args):
    """Return the mode 1 case of a call that only CUDA can run. Here it raises, and is recorded all the same."""

    def program():
        with contextlib.suppress(RuntimeError):
            op(*args)

    (case,) = recorded(program, str(op), mode=1)
    return case


def as_recorded_on_cuda(case, op=None):
    """Return the case with its tensors said to be on CUDA, and perhaps with another op's name."""
    text = json.loads(Path(case.path).read_text())
    for tensor in [*text["tensors"].values(), *text["outcome"].get("tensors", {}).values()]:
        tensor["device"] = "cuda:0"
    Path(case.path).write_text(json.dumps(text | {"op": op or case.op}))
    (edited,) = optrace.load(case.path)
    return edited


def problems(cases, device):
    verdicts = [check(case, device=device) for case in cases]
    return [(verdict.op, verdict.status, verdict.reason) for verdict in verdicts if not verdict.passed]


@pytest.mark.parametrize("mode", [1, 2])
@pytest.mark.parametrize("variant", ["plain", "causal", "masked", "grouped"])
def test_the_cpus_fused_attention_replays_on_a_device(accelerator, variant, mode):
    def program():
        query = torch.randn(2, 4, 6, 8, requires_grad=True)
        key, value = torch.randn(2, 2, 2 if variant == "grouped" else 4, 9, 8, requires_grad=True)
        mask = torch.rand(6, 9) < torch.linspace(0, 1, 6)[:, None] if variant == "masked" else None
        result = F.scaled_dot_product_attention(query, key, value, mask, 0, variant == "causal", enable_gqa=True)
        result.backward(torch.randn_like(result))

    cases = recorded(program, "*for_cpu*", mode)
    assert len(cases) == 2
    assert problems(cases, accelerator) == []
    assert "other ops computed" in check(cases[0], device=accelerator).notes[-1]


def test_an_op_for_the_cpu_alone_is_skipped_on_a_device(accelerator):
    cases = recorded(lambda: torch.nn.LSTM(4, 3)(torch.randn(5, 2, 4)), "aten.mkldnn_rnn_layer")
    if not cases:
        pytest.skip("this PyTorch has no oneDNN")
    verdict = check(cases[0], device=accelerator)
    assert verdict.status == "skipped"
    assert verdict.reason == f"PyTorch has no kernel for aten.mkldnn_rnn_layer.default on {accelerator}"


@pytest.mark.parametrize("mode", [1, 2])
def test_an_op_for_a_device_alone_has_no_reference_and_still_judges_a_kernel(accelerator, mode):
    def program():
        torch.nn.LSTMCell(4, 3).to(accelerator)(torch.randn(2, 4).to(accelerator))

    (case,) = recorded(program, "aten._thnn_fused_lstm_cell", mode)
    assert check(case, device="cpu").status == "skipped"
    assert check(case).status == ("pass" if mode == 2 else "ran")
    assert check(case, lambda *_: 1 / 0).status == "error"


def test_arguments_that_must_be_on_the_host_stay_there(accelerator):
    def program():
        torch.nn.utils.rnn.pack_padded_sequence(torch.randn(5, 2, 4), torch.tensor([5, 3]))
        aten._foreach_addcmul([torch.randn(3)], [torch.randn(3)], [torch.randn(3)], torch.tensor([0.5]))

    cases = recorded(program, "aten._pack_padded_sequence;aten._foreach_addcmul")
    assert len(cases) == 2
    assert problems(cases, accelerator) == []


@pytest.mark.parametrize("direction", ["to the device", "to the CPU"])
def test_what_a_forward_op_saves_may_differ_between_devices(accelerator, direction):
    source, target = ("cpu", accelerator) if direction == "to the device" else (accelerator, "cpu")

    def program():
        x = torch.randn(6, 32).bfloat16().to(source).requires_grad_()
        norms = torch.nn.Sequential(torch.nn.BatchNorm1d(32), torch.nn.LayerNorm(32)).to(source, torch.bfloat16)
        result = F.logsigmoid(norms(x).float())
        result.backward(torch.randn(6, 32).to(source))

    cases = recorded(program, "aten.native_*_norm*;aten.log_sigmoid*")
    assert len(cases) == 6
    assert problems(cases, target) == []


@pytest.mark.parametrize("mode", [1, 2])
def test_statistics_in_float32_are_still_judged(mode):
    def in_float32(x, shape, weight, bias, eps, factor=1):
        result, mean, rstd = aten.native_layer_norm(x.float(), shape, None, None, eps)
        return result.bfloat16(), mean, rstd * factor

    (case,) = recorded(lambda: F.layer_norm(torch.randn(4, 8).bfloat16(), [8]), "aten.native_layer_norm", mode)
    assert check(case, in_float32)
    assert check(case, lambda *args: in_float32(*args, factor=1.1)).status == "fail"
    assert check(case, lambda *args: in_float32(*args, factor=torch.ones(0))).status == "fail"


CALLS_WITH_UNUSED_RESULTS = {
    "native_batch_norm": lambda r: (r(4, 8), r(8), r(8), r(8), r(8).exp(), False, 0.1, 1e-5),
    "log_sigmoid_forward": lambda r: (r(4, 8),),
    "_embedding_bag": lambda r: (r(9, 8), torch.arange(6), torch.tensor([0, 2])),
}


@pytest.mark.parametrize("name", CALLS_WITH_UNUSED_RESULTS)
def test_unused_results_may_have_the_form_that_pytorch_predicts_for_cuda(name):
    op, args = getattr(aten, name), CALLS_WITH_UNUSED_RESULTS[name](torch.randn)
    with torch._subclasses.FakeTensorMode():
        fakes = [torch.empty(a.shape, dtype=a.dtype, device="cuda") if torch.is_tensor(a) else a for a in args]
        _, *predicted = op(*fakes)
    others = [torch.zeros(fake.shape, dtype=fake.dtype) for fake in predicted]
    (case,) = recorded(lambda: op(*args), f"aten.{name}")
    assert check(case, lambda *given: (op(*given)[0], *others))
    assert check(case, lambda *given: (op(*given)[0] + 1, *others)).status == "fail"


def test_softmax_from_float16_to_float32_has_a_reference():
    case = attempted(aten._softmax.default, torch.randn(4, 8).half(), -1, True)
    assert check(case, lambda x, dim, _: x.float().softmax(dim))
    assert check(case, lambda x, *_: x.float()).status == "fail"
    assert check(case, lambda *_: 1 / 0).status == "error"


@pytest.mark.parametrize(("kind", "options"), [("flash", ()), ("efficient", (None, True)), ("cudnn", (None, True))])
def test_cudas_fused_attention_has_a_reference(kind, options):
    op = getattr(aten, f"_scaled_dot_product_{kind}_attention").default
    case = attempted(op, *(torch.randn(1, 2, 8, 16).bfloat16() for _ in range(3)), *options)

    def kernel(query, key, value, *_, factor=0.25):
        scores = query.float() @ key.float().mT * factor
        workspaces = [torch.zeros(2, dtype=torch.int64)] * (len(op._schema.returns) - 2)
        return (scores.softmax(-1) @ value.float()).bfloat16(), scores.logsumexp(-1), *workspaces

    assert check(case, kernel)
    assert check(case, lambda *args: kernel(*args, factor=0.5)).status == "fail"
    assert check(case, lambda *_: 1 / 0).status == "error"


def test_a_dtype_that_only_the_device_has_gets_its_reference_in_float64(sim):
    def exact(x):
        return torch.special.airy_ai(x.cpu().double()).to(x)

    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl("special_airy_ai", exact, "PrivateUse1")
        (case,) = recorded(lambda: torch.special.airy_ai(torch.randn(64).half().to(sim)), "aten.special_airy_ai", 1)
    assert check(case, exact)
    assert check(case, lambda x: exact(x) * 2).status == "fail"
    assert check(case, lambda x: 1 / 0).status == "error"


def test_an_op_of_cudnn_replays_on_the_cpu_by_pytorchs_formula():
    def cudnn_batch_norm(x, weight, bias, mean, variance, training, momentum, eps):
        return *aten.native_batch_norm(x, weight, bias, mean, variance, training, momentum, eps), x.new_ones(9).byte()

    args = (torch.randn(4, 3, 5), torch.randn(3), torch.randn(3), torch.zeros(3), torch.ones(3), True, 0.1, 1e-5)
    (case,) = recorded(lambda: optrace.op(cudnn_batch_norm)(*args))
    assert check(as_recorded_on_cuda(case, "aten.cudnn_batch_norm.default"), device="cpu")
