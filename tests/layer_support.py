"""A small model for the tests of `--hook modules`. Replay imports this module as the one that defines the classes."""

import tempfile

import torch
from torch import nn

import optrace


class Cache:
    def __init__(self):
        self.keys = []

    def update(self, key):
        self.keys.append(key)
        return torch.cat(self.keys)


class MLP(nn.Module):
    def __init__(self):
        super().__init__()
        self.up = nn.Linear(8, 96)
        self.act = nn.ReLU()
        self.down = nn.Linear(96, 8)

    def forward(self, x):
        return self.down(self.act(self.up(x)))


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.mlp = MLP()

    def forward(self, x, cache=None):
        if cache is not None:
            x = x + cache.update(x).mean(0)
        return x + self.mlp(x)


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList([Block(), Block()])

    def forward(self, x, cache=None):
        for layer in self.layers:
            x = layer(x, cache=cache)
        return x


def seeded(make_module):
    """Return a new module, and an input for it."""
    torch.manual_seed(0)
    return make_module(), torch.randn(2, 8)


def record_modules(work, mode=2, hooks=("modules",), **options):
    """Call `work` under the hook, and return the folder that has its cases."""
    folder = tempfile.mkdtemp(dir=".")
    with optrace.capture(mode, dir=folder, hooks=hooks, **options):
        work()
    return folder


def cases_of(module, *args, ops=None):
    """Return the cases of one call of the module, which needs no gradients."""
    with torch.no_grad():
        return list(optrace.load(record_modules(lambda: module(*args)), ops=ops))
