"""`--hook modules` under `watch`: a plain function is judged beside a module, or runs in its place."""

from types import ModuleType

import pytest

import optrace

torch = pytest.importorskip("torch")

from layer_support import Cache, Model, seeded  # noqa: E402

KERNELS = """
import optrace, torch

@optrace.implements("Block")
def block(self, x, cache):
    x = x + cache.update(x).mean(0)
    return x + self.mlp.down(self.mlp.up(x).ACTIVATION())
"""

hook_calls = []


def count_call(module, args, result):
    hook_calls.append(module)


def kernels_with(activation):
    module = ModuleType("my_kernels")
    exec(KERNELS.replace("ACTIVATION", activation), vars(module))
    return module


def train():
    """Return the result of two calls that share a cache, a weight's gradient, and all that is in the cache."""
    model, x = seeded(Model)
    cache = Cache()
    y = model(model(x, cache), cache)
    y.sum().backward()
    return torch.cat([y, model.layers[0].mlp.up.weight.grad, *cache.keys]).detach()


@pytest.mark.parametrize(("activation", "swap"), [("relu", False), ("relu", True), ("tanh", False), ("tanh", True)])
def test_only_a_wrong_function_fails_and_only_swapping_changes_the_program(activation, swap):
    expected = train()
    with optrace.watch(impl=kernels_with(activation), hooks=["modules"], swap=swap) as results:
        actual = train()
    assert bool(results) == (activation == "relu")
    assert torch.equal(actual, expected) == (activation == "relu" or not swap)


def test_the_programs_hooks_do_not_run_again():
    model, x = seeded(Model)
    model.layers[0].mlp.up.register_forward_hook(count_call)
    with optrace.watch(impl=kernels_with("relu"), hooks=["modules"]) as results:
        model(x, Cache())
    assert results
    assert hook_calls == [model.layers[0].mlp.up]
