"""What `optrace watch` costs in time and memory, while GPT-2 generates and while a convnet takes a training step.

Each row is a function that takes an empty folder and yields `Result`s. The peers are two dispatch modes of the kind
that vendors write: one reruns every op on clones and calls `allclose`, and one calls `isnan` and `isinf`.
"""

import multiprocessing
import re
from concurrent.futures import ProcessPoolExecutor
from functools import cache, partial
from pathlib import Path
from types import ModuleType

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

import optrace
from benchmarks.peers.fingerprints import generate, gpt2, train
from benchmarks.peers.timing import Result, interleaved, megabytes

# Each target is a multiple of the bare run's time.
EVERY_OP_TARGET = 3.4
SAMPLE_TARGET = 1.4
NAN_TARGET = 1.2
MEMORY_TARGET = 3  # times the largest call's tensors, beyond the bare run's memory


def tensors_in(*values):
    return [leaf for leaf in tree_leaves(values) if isinstance(leaf, torch.Tensor)]


class RerunningMode(TorchDispatchMode):
    """Runs each op that is no view again on clones of its inputs, and counts the results that are not close."""

    mismatches = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func.is_view:
            return func(*args, **(kwargs or {}))
        cloned_args, cloned_kwargs = tree_map_only(torch.Tensor, torch.clone, (args, kwargs or {}))
        result = func(*args, **(kwargs or {}))
        for first, second in zip(tensors_in(result), tensors_in(func(*cloned_args, **cloned_kwargs)), strict=True):
            self.mismatches += not torch.allclose(first, second, equal_nan=True)
        return result


class NanCheckingMode(TorchDispatchMode):
    """Counts the results that have a NaN or an Inf. It passes over views."""

    findings = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        if not func.is_view:
            for tensor in tensors_in(result):
                self.findings += tensor.is_floating_point() and bool(tensor.isnan().any() or tensor.isinf().any())
        return result


class SurveyingMode(TorchDispatchMode):
    """Collects the ops that run, and the bytes of the largest call's inputs and results."""

    def __init__(self):
        super().__init__()
        self.ops = set()
        self.largest_call = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        if not func.is_view:
            self.ops.add(func)
            sizes = {tensor.data_ptr(): tensor.nbytes for tensor in tensors_in(args, kwargs, result)}
            self.largest_call = max(self.largest_call, sum(sizes.values()))
        return result


@cache
def survey(work):
    """Return a `SurveyingMode` that has seen the work."""
    work()  # The first step of training calls other ops than later ones do.
    with SurveyingMode() as mode:
        work()
    return mode


@cache
def kernels_for(work):
    """Return a module with a kernel for each op of the work, which just calls that op. watch cannot know that."""
    module = ModuleType("every_op")
    for op in survey(work).ops:
        kernel = partial(op._op)
        setattr(module, str(op).replace(".", "_"), optrace.implements(str(op))(kernel))
    return module


def kernels_that_round_otherwise(work):
    """Return the same kernels, but with an `addmm` that sums in another order, as a real kernel would."""

    @optrace.implements("aten.addmm.default")
    def addmm(bias, left, right):
        half = len(right) // 2
        return bias + (left[:, half:] @ right[half:] + left[:, :half] @ right[:half])

    module = ModuleType("other_rounding")
    module.addmm = addmm
    return [module, kernels_for(work)]


def watching(work, folder, **options):
    """Return a function that does the work under a new watch, which must find nothing wrong."""

    def run():
        with optrace.watch(hooks=["torch"], dir=folder, **options) as results:
            work()
        assert results, str(results)

    return run


def under(mode_class, work):
    """Return a function that does the work under a new dispatch mode of this class."""

    def run():
        with mode_class():
            work()

    return run


def generate_64_tokens():
    gpt2().generate(torch.tensor([[464, 318, 257, 922, 110]]), max_new_tokens=64, min_new_tokens=64, do_sample=False)


def every_op(title, work, folder, rounds):
    watched = watching(work, folder, impl=kernels_for(work))
    times = interleaved(rounds, plain=work, watch=watched, peer=under(RerunningMode, work))
    yield Result(f"{title}, watch of every op", times["watch"], "the bare run", times["plain"], 1 / EVERY_OP_TARGET)
    yield Result("The same, beside a peer", times["watch"], "clone, rerun, allclose", times["peer"], None)


def with_other_rounding(title, work, folder, rounds):
    times = interleaved(rounds, plain=work, watch=watching(work, folder, impl=kernels_that_round_otherwise(work)))
    yield Result(f"{title}, every op, addmm rounds otherwise", times["watch"], "the bare run", times["plain"], None)


def for_nans(title, work, folder, rounds):
    times = interleaved(rounds, plain=work, watch=watching(work, folder, nan=True), peer=under(NanCheckingMode, work))
    yield Result(f"{title}, watch --nan", times["watch"], "the bare run", times["plain"], 1 / NAN_TARGET)
    yield Result("The same, beside a peer", times["watch"], "isnan and isinf", times["peer"], None)


def sampled(title, work, kernels, folder, rounds):
    times = interleaved(rounds, plain=work, watch=watching(work, folder, impl=kernels, sample=3))
    yield Result(f"{title}, watch --sample 3", times["watch"], "the bare run", times["plain"], 1 / SAMPLE_TARGET)


def generating(folder, rounds=5):
    yield from every_op("GPT-2, 8 tokens", generate, folder, rounds)
    yield from with_other_rounding("GPT-2, 8 tokens", generate, folder, (rounds + 1) // 2)
    yield from sampled("GPT-2, 64 tokens", generate_64_tokens, kernels_for(generate), folder, (rounds + 1) // 2)
    yield from for_nans("GPT-2, 8 tokens", generate, folder, 2 * rounds + 1)


def train_16_steps():
    for _ in range(16):
        train()


def training(folder, rounds=3):
    yield from every_op("ResNet-18, a training step", train, folder, rounds)
    yield from sampled("ResNet-18, 16 training steps", train_16_steps, kernels_for(train), folder, 1)
    yield from for_nans("ResNet-18, a training step", train, folder, 2 * rounds + 1)


def peak_memory(work):
    """Return the most bytes that the process has in memory during the work. This needs Linux."""
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    work()
    return int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]) * 1024


def added_memory(work, folder, options):
    """Return the bytes that a watch adds to the work's peak, and the bytes of the largest call's tensors."""
    torch.set_num_threads(1)
    options = options or {"impl": kernels_for(work)}
    largest_call = survey(work).largest_call
    watching(lambda: torch.ones(2).exp(), folder)()  # imports optrace's own code
    bare = peak_memory(work)
    return peak_memory(watching(work, folder, **options)) - bare, largest_call


def memory(folder):
    """Measure each watch in a new process, in which no earlier one has left free memory for it."""
    watches = {"of every op": None, "--ref float64": {"ref": "float64"}}
    for title, work in (("GPT-2, 8 tokens", generate), ("ResNet-18, a training step", train)):
        for name, options in watches.items():
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
                added, largest_call = pool.submit(added_memory, work, folder, options).result()
            work_name = f"{title}, memory added by watch {name}"
            yield Result(work_name, max(added, 1), "the largest call", largest_call, 1 / MEMORY_TARGET, megabytes)
