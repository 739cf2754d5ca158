"""What `--hook modules --stats` adds while GPT-2 generates 8 tokens, beside the debugger that transformers has.

The row is a function that takes an empty folder and yields `Result`s.
"""

import copy
import itertools

import torch
from transformers import model_addition_debugger_context

import optrace
from benchmarks.peers.fingerprints import gpt2
from benchmarks.peers.model import forget_signatures
from benchmarks.peers.timing import Result, added, interleaved
from optrace.recording.signature import withholding

TARGET = 3  # times less added than the peer


def generate(model):
    model.generate(torch.tensor([[464, 318, 257, 922, 110]]), max_new_tokens=8, min_new_tokens=8, do_sample=False)


def generating(folder, rounds=7):
    """Each round starts as a new process would, with an empty folder and no known signature."""
    new_folders = (folder / str(number) for number in itertools.count())
    debugged_model = copy.deepcopy(gpt2())  # The debugger leaves attributes on its model.

    def recording():
        with optrace.capture(1, dir=next(new_folders), hooks=["modules"], stats=True):
            generate(gpt2())

    def debugging():
        with model_addition_debugger_context(debugged_model, debug_path=str(next(new_folders)), do_prune_layers=False):
            generate(debugged_model)

    def forget():
        forget_signatures()
        withholding._objects.clear()

    times = interleaved(rounds, forget, plain=lambda: generate(gpt2()), optrace=recording, peer=debugging)
    cost = added(times)
    peer = "model_addition_debugger_context"
    yield Result("GPT-2, 8 tokens, added by --hook modules --stats", cost["optrace"], peer, cost["peer"], TARGET)
