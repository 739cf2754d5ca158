"""Check `optrace.watch` on pretrained models: it changes nothing, raises no false alarm, and catches planted faults.

    python benchmarks/watched_models.py [CHECK ...] [--model NAME ...]

The exit status is 1 if a check fails.
"""

import argparse
import hashlib
import random
import sys
import tempfile
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from types import ModuleType

import numpy as np
import torch
import transformers

import optrace
from optrace.recording import summary

MODELS = {"gpt2": "openai-community/gpt2", "smollm2": "HuggingFaceTB/SmolLM2-135M-Instruct"}
TOKENS = torch.tensor([[464, 318, 257, 922, 110, 290, 262, 1110, 373, 845, 890, 13]] * 2)
PADDING_MASK = torch.tensor([[1] * 12, [1] * 9 + [0] * 3])


def load(name, dtype=torch.float32):
    return transformers.AutoModelForCausalLM.from_pretrained(MODELS[name], dtype=dtype)


def kernels(**functions):
    """Return a module in which each function implements the op of its keyword. `aten_mm` stands for `aten.mm`."""
    module = ModuleType("kernels_under_test")
    for name, function in functions.items():
        setattr(module, name, optrace.implements(name.replace("aten_", "aten."))(function))
    return module


def digest(tensors):
    """Return a hash of the tensors' bits, and of all the random streams."""
    state = hashlib.sha256(repr((random.getstate(), np.random.get_state()[1].tolist())).encode())
    for tensor in (*tensors, torch.get_rng_state()):
        state.update(tensor.detach().contiguous().view(-1).view(torch.uint8).numpy())
    return state.hexdigest()[:12]


def generate(model):
    transformers.set_seed(0)
    options = {"max_new_tokens": 3, "do_sample": True, "output_logits": True, "return_dict_in_generate": True}
    output = model.eval().generate(TOKENS[:1, :5], **options)
    return digest([output.sequences, *output.logits])


def train(model, steps=1):
    transformers.set_seed(0)
    optimiser = torch.optim.SGD(model.parameters(), 1e-3)
    for _ in range(steps):
        optimiser.zero_grad()
        loss = model.train()(TOKENS, attention_mask=PADDING_MASK, labels=TOKENS).loss
        loss.backward()
        optimiser.step()
    return digest([loss, *model.parameters(), *(parameter.grad for parameter in model.parameters())])


def plain_hook(folder):
    return optrace.capture(1, dir=folder / "plain", hooks=["torch"], ops="none")


def bytes_in(folder):
    return sum(path.stat().st_blocks * 512 for path in folder.rglob("*"))


class Activation(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def activation_paths(model):
    return [path for path, _ in model.named_modules() if path.endswith((".act", ".act_fn"))]


def invisible(name, folder):
    """Every op runs twice, and the program's results, gradients and random streams stay as under a plain hook."""
    for work in (generate, train):
        model = load(name)
        with plain_hook(folder):
            expected = work(model)
        model = load(name)
        with optrace.watch(hooks=["torch"], dir=folder) as results:
            watched = work(model)
        yield watched == expected and bool(results), f"{work.__name__}: {watched} and {expected}; {results}"


def layers(name, folder):
    """Every layer runs twice while the model generates."""
    model = load(name)
    expected = generate(model)
    with optrace.watch(hooks=["modules"], dir=folder, sample=1) as results:
        watched = generate(model)
    yield watched == expected and bool(results), f"generate: {watched} and {expected}; {results}"


def one_shape(name, folder):
    """A kernel for `add` is wrong for the hidden states of the prompt, and right for those of each later token."""
    model = load(name)
    wrong_shape = (1, 5, model.config.hidden_size)

    def add(x, y, alpha=1):
        is_wrong = x.shape == wrong_shape == getattr(y, "shape", None)
        return torch.add(x, y, alpha=1.001 if is_wrong else alpha)

    with plain_hook(folder):
        expected = generate(model)
    with optrace.watch(kernels(aten_add=add), hooks=["torch"], dir=folder) as results:
        watched = generate(model)
    cases, size = optrace.load(folder), bytes_in(folder / "gen_case")
    is_met = watched == expected and len(cases) == 1 and optrace.check(cases[0], add).status == "fail"
    yield is_met, f"{dict(results.counts)}; {len(cases)} case, {size:,} bytes"


def float64(name, folder):
    """A healthy training step passes against the CPU in double precision."""
    for dtype in (torch.float32, torch.bfloat16):
        model = load(name, dtype)
        with optrace.watch(ref="float64", hooks=["torch"], dir=folder) as results:
            train(model)
        yield bool(results), f"{dtype}: {results}"


def swap(name, folder):
    """An activation is swapped for a kernel with its own backward pass, which is right or is 10% too large."""

    class Silu(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, factor):
            ctx.save_for_backward(x)
            ctx.factor = factor
            return x / (1 + (-x).exp())

        @staticmethod
        def backward(ctx, gradient):
            (x,) = ctx.saved_tensors
            return ctx.factor * gradient * x.sigmoid() * (1 + x * (1 - x.sigmoid())), None

    def train_with(activation, context):
        model = load(name)
        for path in activation_paths(model):
            model.set_submodule(path, Activation(activation))
        with context as results:
            return train(model, steps=2), results

    original = optrace.op("silu")(lambda x: torch.nn.functional.silu(x))
    digests = []
    for factor in (1.0, 1.1):
        kernel = partial(lambda factor, x: Silu.apply(x, factor), factor)
        by_hand, _ = train_with(kernel, nullcontext())
        swapped, results = train_with(original, optrace.watch(kernels(silu=kernel), swap=True, dir=folder))
        digests.append(swapped)
        is_met = swapped == by_hand and bool(results) == (factor == 1) and len(set(digests)) == len(digests)
        yield is_met, f"backward times {factor}: {swapped} and {by_hand} by hand; {dict(results.counts)}"


def train_small(name, steps, nan_step):
    """Train the model's architecture at a small size, in float16 with a scaler, with padding and causal masks."""
    torch.manual_seed(0)
    sizes = {"num_hidden_layers": 2, "hidden_size": 32, "num_attention_heads": 2, "vocab_size": 128}
    if name != "gpt2":
        sizes |= {"intermediate_size": 64, "num_key_value_heads": 1, "head_dim": 16}
    config = transformers.AutoConfig.from_pretrained(MODELS[name], **sizes)
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager").train()
    optimiser = torch.optim.SGD(model.parameters(), 0.01)
    scaler = torch.amp.GradScaler("cpu", init_scale=2.0**24, growth_interval=20)
    for step in range(steps):
        if step == nan_step:
            model.get_submodule(activation_paths(model)[1]).forward = torch.sqrt
        tokens = torch.randint(128, (2, 12))
        optimiser.zero_grad()
        with torch.autocast("cpu", torch.float16):
            loss = model(tokens, attention_mask=PADDING_MASK, labels=tokens).loss
        scaler.scale(loss).backward()
        scaler.step(optimiser)
        scaler.update()
    return scaler.get_scale()


def nan(name, folder):
    """A healthy run raises no alarm, and a NaN that is planted at step 250 of 300 is named."""
    with optrace.watch(nan=True, hooks=["torch"], dir=folder) as results:
        scale = train_small(name, 60, nan_step=None)
    yield bool(results) and scale < 2**24, f"healthy, with the scale lowered to {scale:,.0f}: {results}"
    with optrace.watch(nan=True, hooks=["torch"], dir=folder) as results:
        train_small(name, 300, nan_step=250)
    reasons = [f"{failure.op}: {failure.reason}" for failure in results.failures]
    is_named = len(reasons) == 1 and all(word in reasons[0] for word in ("sqrt", "step 250", ".1.mlp.act"))
    yield is_named and bytes_in(folder) < 50e6, f"{reasons}; {bytes_in(folder):,} bytes"


CHECKS = {check.__name__: check for check in (invisible, layers, one_shape, float64, swap, nan)}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checks", nargs="*", help=", ".join(CHECKS))
    parser.add_argument("--model", action="append", choices=MODELS)
    arguments = parser.parse_args()
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    are_all_met = True
    for check in arguments.checks or CHECKS:
        for name in arguments.model or MODELS:
            with tempfile.TemporaryDirectory() as folder:
                for is_met, description in CHECKS[check](name, Path(folder)):
                    print(f"{'ok    ' if is_met else 'FAILED'} {check}, {name}: {description}", flush=True)
                    are_all_met &= is_met
    summary.cancel()
    sys.exit(0 if are_all_met else 1)


if __name__ == "__main__":
    main()
