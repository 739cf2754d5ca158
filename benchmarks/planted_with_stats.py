"""Record real models with `--stats`, and see whether `diff` names a planted fault, and no call of a healthy run.

Each fault is planted in one call, chosen at random, of a second run. That run is otherwise the same as the first, or
it also rounds differently in all its products and convolutions.
"""

import argparse
import copy
import random
import sys
import tempfile
from collections import Counter
from collections.abc import Callable
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import NamedTuple

import torch
import transformers as hf
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

import optrace
from optrace.diagnose.compact_calls import select_run
from optrace.diagnose.diff.compare_runs import compare_runs
from optrace.diagnose.diff.findings import NEW_DIFFERENCE_KINDS
from optrace.recording import summary
from optrace.runtime import stack

TOKENS = [[464, 2068, 7586, 2183, 1804, 625, 262, 1693, 3290, 13, 632, 373, 257, 922, 1110, 329]]
ROUNDED_OTHERWISE = ("mm", "addmm", "bmm", "convolution", "convolution_backward", "sum", "mean", "_softmax")


def generate(model, dtype):
    model.generate(torch.tensor(TOKENS), max_new_tokens=3, min_new_tokens=3, do_sample=False, pad_token_id=0)


def train_text(model, dtype):
    """Take two steps of Adam. Only the last layers and the biases learn, to save time."""
    parameters = list(model.parameters())
    for parameter in parameters[:-40]:
        parameter.requires_grad_(parameter.ndim == 1)
    learning = [parameter for parameter in parameters if parameter.requires_grad and parameter.numel() < 3e6]
    optimiser = torch.optim.AdamW(learning, lr=1e-4, foreach=True)
    tokens = torch.tensor([TOKENS[0], TOKENS[0][::-1]])
    for _ in range(2):
        optimiser.zero_grad()
        model(tokens, attention_mask=(tokens != 329).long(), labels=tokens).loss.backward()
        nn.utils.clip_grad_norm_(learning, 1.0)
        optimiser.step()


def train_images(model, dtype):
    optimiser = torch.optim.SGD(model.train().parameters(), lr=1e-3, momentum=0.9)
    output = model(torch.randn(4, 3, 64, 64).to(dtype))
    nn.functional.cross_entropy(getattr(output, "logits", output), torch.arange(4)).backward()
    optimiser.step()


def see_image(model, dtype):
    with torch.no_grad():
        model(torch.randn(1, 3, 112, 112).to(dtype), interpolate_pos_encoding=True)


def small_convnet():
    def block(inputs, outputs):
        return [nn.Conv2d(inputs, outputs, 3, padding=1), nn.BatchNorm2d(outputs), nn.ReLU(True), nn.MaxPool2d(2)]

    return nn.Sequential(*block(3, 16), *block(16, 32), *block(32, 32), nn.Flatten(), nn.Linear(2048, 10))


def pretrained(kind, name):
    return lambda: kind.from_pretrained(name, dtype=torch.float32).eval()


class Workload(NamedTuple):
    load: Callable[[], nn.Module]
    run: Callable[[nn.Module, torch.dtype], None]


WORKLOADS = {
    # The rules of `diff` were developed on these three.
    "distilgpt2": Workload(pretrained(hf.AutoModelForCausalLM, "distilbert/distilgpt2"), generate),
    "distilgpt2-training": Workload(pretrained(hf.AutoModelForCausalLM, "distilbert/distilgpt2"), train_text),
    "convnet-training": Workload(small_convnet, train_images),
    # These four were first run afterwards.
    "smollm2": Workload(pretrained(hf.AutoModelForCausalLM, "HuggingFaceTB/SmolLM2-135M-Instruct"), generate),
    "t5-training": Workload(pretrained(hf.AutoModelForSeq2SeqLM, "google-t5/t5-small"), train_text),
    "dinov2": Workload(pretrained(hf.AutoModel, "facebook/dinov2-small"), see_image),
    "resnet50-training": Workload(pretrained(hf.AutoModelForImageClassification, "microsoft/resnet-50"), train_images),
    # One rule was widened after those four had run, and then these were first run.
    "gpt2": Workload(pretrained(hf.AutoModelForCausalLM, "openai-community/gpt2"), generate),
    "distilbert-training": Workload(
        pretrained(hf.AutoModelForMaskedLM, "distilbert/distilbert-base-uncased"), train_text
    ),
    "vit": Workload(pretrained(hf.AutoModelForImageClassification, "google/vit-base-patch16-224"), see_image),
}


def scale(result):
    result.mul_(1.001)


def add_noise(result):
    generator = torch.Generator().manual_seed(0)
    result.mul_(1 + 1e-3 * torch.randn(result.shape, generator=generator))


def swap_rows(result):
    rows = result.squeeze()
    rows[[0, -1]] = rows[[-1, 0]]


def zero_last_column(result):
    result[..., -1] = 0


def flip_one_sign(result):
    result[tuple(size // 2 for size in result.shape)] *= -1


FAULTS = {
    "0.1% too large": scale,
    "0.1% of noise": add_noise,
    "rows swapped": swap_rows,
    "tail zeroed": zero_last_column,
    "one sign flipped": flip_one_sign,
}


class OtherKernels(TorchDispatchMode):
    """Lies below optrace's hook, where kernels do. It may round differently, and damage the result of one call."""

    def __init__(self, rounds_otherwise=False, damage=None, target=0):
        super().__init__()
        self.rounds_otherwise = rounds_otherwise
        self.damage = damage
        self.target = target  # the first call that may be damaged, counted among those that can be
        self.candidates = 0
        self.damaged_call = None  # its number in the log

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if self.rounds_otherwise and func.overloadpacket.__name__ in ROUNDED_OTHERWISE:
            wide_args = tree_map_only(torch.Tensor, lambda x: x.double() if x.is_floating_point() else x, args)
            result = func(*wide_args, **(kwargs or {}))
            result = tree_map_only(torch.Tensor, lambda x: x.float() if x.is_floating_point() else x, result)
        else:
            result = func(*args, **(kwargs or {}))
        first = result[0] if isinstance(result, tuple) else result
        frame = stack.innermost_running_op()
        is_recorded = frame is not None and frame.call is not None and not func.is_view
        if is_recorded and isinstance(first, torch.Tensor) and first.is_floating_point() and first.numel() > 1:
            self.candidates += 1
            if self.damage and self.damaged_call is None and self.candidates > self.target:
                self._try_to_damage(first, frame.call.number)
        return result

    def _try_to_damage(self, result, number):
        """Damage the result, unless that would change next to nothing, as in a tensor of zeros."""
        damaged = result.clone()
        self.damage(damaged)
        if 5e-4 * result.norm() < (damaged - result).norm() < torch.inf:
            result.copy_(damaged)
            self.damaged_call = number


def record(workload, model, folder, kernels=None, dtype=torch.float32, context=nullcontext, mode=1):
    model = copy.deepcopy(model).to(dtype)
    torch.manual_seed(0)
    with context(), kernels or nullcontext(), optrace.capture(mode, dir=folder, hooks=["torch"], stats=True):
        workload.run(model, dtype)
    return Path(folder)


def compare(a, b):
    """Return the calls that `diff` names, and its count of each kind of finding."""
    compared = list(compare_runs(list(select_run(a, None, None).read()), list(select_run(b, None, None).read()), {}))
    return [row for row in compared if row.finding.kind in NEW_DIFFERENCE_KINDS], Counter(
        row.finding.kind for row in compared
    )


def describe(named):
    return "; ".join(f"{row.call} ({row.finding.reason})" for row in named[:2]) or "nothing"


def try_healthy_runs(name, workload, model, folder):
    """Yield whether each healthy run goes without a named call."""
    variants = {
        "other summation": {"kernels": OtherKernels(rounds_otherwise=True)},
        "plain attention, no oneDNN": {"context": plain_kernels},
        "autocast": {"context": lambda: torch.autocast("cpu", torch.bfloat16, cache_enabled=False)},
        "float64": {"dtype": torch.float64},
        "bfloat16": {"dtype": torch.bfloat16},
    }
    for variant, options in variants.items():
        named, kinds = compare(folder / "a", record(workload, model, folder / variant, **options))
        print(f"| {name} | healthy: {variant} | {describe(named)} | {dict(kinds)} |", flush=True)
        yield "healthy", not named


@contextmanager
def plain_kernels():
    """Use PyTorch's simplest kernels for attention and for convolutions."""
    with sdpa_kernel(SDPBackend.MATH), torch.backends.mkldnn.flags(enabled=False, allow_tf32=None):
        yield


def try_faults(name, workload, model, folder, candidates, tries):
    """Yield whether each planted fault is the first call that is named."""
    chooser = random.Random(name)
    for fault, damage in FAULTS.items():
        for attempt in range(tries):
            kernels = OtherKernels(attempt % 2 == 1, damage, chooser.randrange(candidates))
            second_run = record(workload, model, folder / f"{fault} {attempt}", kernels)
            if kernels.damaged_call is None:
                continue
            named, _ = compare(folder / "a", second_run)
            is_named = [row.b.number for row in named] == [kernels.damaged_call]
            setting = "other summation" if kernels.rounds_otherwise else "same kernels"
            if not is_named:
                planted = next(c for c in select_run(second_run, None, None).read() if c.number == kernels.damaged_call)
                print(f"| {name} | {fault} in {planted}, {setting} | {describe(named)} | MISSED |", flush=True)
            yield f"{fault}, {setting}", is_named


def size_of(folder):
    return sum({path.stat().st_ino: path.stat().st_size for path in folder.rglob("*") if path.is_file()}.values())


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.planted_with_stats", description=__doc__)
    parser.add_argument("workloads", nargs="*", default=list(WORKLOADS), help=", ".join(WORKLOADS))
    parser.add_argument("--tries", type=int, default=4, help="for each kind of fault")
    parser.add_argument("--sizes", action="store_true", help="also record in mode 2, to compare the sizes")
    options = parser.parse_args()
    torch.set_num_threads(1)
    hf.logging.set_verbosity_error()
    hf.logging.disable_progress_bar()
    results = []
    for name in options.workloads:
        workload = WORKLOADS[name]
        torch.manual_seed(0)
        model = workload.load()
        with tempfile.TemporaryDirectory() as directory:
            folder = Path(directory)
            counter = OtherKernels()
            size = size_of(record(workload, model, folder / "a", counter))
            if options.sizes:
                full_size = size_of(record(workload, model, folder / "values", mode=2))
                print(f"| {name} | {size / 1e6:.2f} MB | 1/{full_size // size} of mode 2 | |", flush=True)
            results += try_healthy_runs(name, workload, model, folder)
            results += try_faults(name, workload, model, folder, counter.candidates, options.tries)
    summary.cancel()
    totals = Counter(kind for kind, _ in results)
    for kind, count in totals.items():
        print(f"{kind}: {results.count((kind, True))} of {count} right")
    sys.exit(not all(is_right for _, is_right in results))


if __name__ == "__main__":
    main()
