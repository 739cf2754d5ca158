"""What mode 1 with `--stats` costs, as a multiple of the bare run: GPT-2 generating 8 tokens, and a convnet learning.

Each row is a function that takes an empty folder and yields `Result`s, each of which compares two costs.
"""

import itertools
from functools import cache

import torch
import transformers
from torch.utils._debug_mode import DebugMode

import optrace
from benchmarks.peers.timing import Result, interleaved

TARGET = 1.5  # times the bare run


@cache
def gpt2():
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    return transformers.AutoModelForCausalLM.from_pretrained("openai-community/gpt2").eval()


def generate():
    gpt2().generate(torch.tensor([[464, 318, 257, 922, 110]]), max_new_tokens=8, min_new_tokens=8, do_sample=False)


@cache
def resnet18():
    config = transformers.ResNetConfig(depths=[2, 2, 2, 2], hidden_sizes=[64, 128, 256, 512], layer_type="basic")
    model = transformers.ResNetForImageClassification(config).train()
    return model, torch.optim.SGD(model.parameters(), lr=1e-3, momentum=0.9), torch.randn(8, 3, 128, 128)


def train():
    model, optimiser, images = resnet18()
    optimiser.zero_grad()
    model(images, labels=torch.arange(8) % 2).loss.backward()
    optimiser.step()


def compare(title, work, folder, rounds):
    """Time the work bare, in mode 1 with and without `--stats`, and with DebugMode's hashes. Each folder is new."""
    new_folders = (folder / str(number) for number in itertools.count())

    def recording(stats):
        def run():
            with optrace.capture(1, dir=next(new_folders), hooks=["torch"], stats=stats):
                work()

        return run

    def hashing():
        with DebugMode(), DebugMode.log_tensor_hashes(hash_fn="hash_tensor"):
            work()

    times = interleaved(rounds, plain=work, mode_1=recording(False), stats=recording(True), hashes=hashing)
    yield Result(f"{title}, mode 1 with --stats", times["stats"], "the bare run", times["plain"], 1 / TARGET)
    yield Result("The same, beside mode 1 alone", times["stats"], "mode 1", times["mode_1"], None)
    yield Result("The same, beside a peer", times["stats"], "DebugMode's hashes", times["hashes"], None)


def generating(folder, rounds=11):
    yield from compare("GPT-2, 8 tokens", generate, folder, rounds)


def training(folder, rounds=5):
    yield from compare("ResNet-18, a training step", train, folder, rounds)
