"""The line and the module at which the hook places each op."""

import linecache

import pytest

import optrace
from support import rows

torch = pytest.importorskip("torch")


class Pair(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.first = torch.nn.Linear(3, 3)
        self.second = torch.nn.Linear(3, 3)

    def forward(self, x):
        return self.second(self.first.forward(x)).tanh()

    def encode(self, x):
        return self.second(self.first(x))


class Outer(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.pair = Pair()

    def forward(self, x):
        return self.pair.forward(x)


class Double(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x + x

    @staticmethod
    def backward(ctx, grad):
        return grad.add(grad)


def hooked():
    return optrace.capture(1, hooks=["torch"])


def places(op):
    """Return the module and the text of the line, for each call of the op."""
    calls = rows("log", "--ops", op)
    sites = [call["site"].rpartition(":") for call in calls]
    lines = [linecache.getline(file, int(number)).strip() for file, _, number in sites]
    return list(zip([call["module"] for call in calls], lines, strict=True))


@pytest.mark.parametrize(
    ("make_model", "method", "paths"),
    [
        (Pair, "forward", ["first", "second", "Pair"]),
        (Pair, "encode", ["first", "second"]),
        (Outer, "__call__", ["pair.first", "pair.second", "pair"]),
    ],
)
def test_a_module_that_is_run_through_a_method_has_its_path(make_model, method, paths):
    model = make_model()
    with hooked():
        getattr(model, method)(torch.ones(1, 3))
    assert [module for module, _ in places("aten.addmm;aten.tanh")] == paths


def test_a_backward_op_is_placed_at_its_forward_line():
    model = Outer()
    with hooked():
        y = model(torch.ones(1, 3)).sigmoid()
        y = Double.apply(y)
        y[0].cos_()
        y.sum().backward()
    assert places("aten.tanh_backward") == [("pair (backward)", "return self.second(self.first.forward(x)).tanh()")]
    assert places("aten.sigmoid_backward") == [("(backward)", "y = model(torch.ones(1, 3)).sigmoid()")]
    assert places("aten.sin") == [("(backward)", "y[0].cos_()")]
    assert places("aten.add")[-1] == ("(backward)", "return grad.add(grad)")


@pytest.mark.parametrize("is_reentrant", [False, True])
def test_a_backward_op_of_a_checkpointed_block_is_placed_in_the_block(is_reentrant):
    from torch.utils.checkpoint import checkpoint

    def block(x):
        return x.sigmoid()

    with hooked():
        checkpoint(block, torch.ones(3, requires_grad=True), use_reentrant=is_reentrant).sum().backward()
    assert places("aten.sigmoid_backward") == [("(backward)", "return x.sigmoid()")]


@pytest.mark.parametrize("is_reentrant", [False, True])
def test_choosing_a_module_inside_a_checkpoint_covers_its_second_run_and_its_backward_pass(is_reentrant):
    from torch.utils.checkpoint import checkpoint

    class Checkpointed(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.block = torch.nn.Sequential(torch.nn.Sigmoid(), torch.nn.Tanh(), torch.nn.Sigmoid())

        def forward(self, x):
            return checkpoint(self.block, x, use_reentrant=is_reentrant)

    with optrace.capture(1, hooks=["torch"], modules="block.1"):
        Checkpointed()(torch.ones(3, requires_grad=True)).sum().backward()
    assert [row["op"] for row in rows("log")] == ["aten.tanh.default"] * 2 + ["aten.tanh_backward.default"]


@pytest.mark.parametrize("ops", ["all", "halve"])
def test_decorated_kernels_get_their_module_without_a_hook(ops):
    double = optrace.op("double")(lambda x: x * 2)
    halve = optrace.op("halve")(lambda gradient: gradient / 2)

    class Kernel(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: double(x))
        backward = staticmethod(lambda ctx, gradient: halve(gradient))

    class Layer(torch.nn.Module):
        def forward(self, x):
            return Kernel.apply(x)

    with optrace.capture(1, ops=ops, modules="1"):
        torch.nn.Sequential(Layer(), Layer(), Layer())(torch.ones(3, requires_grad=True)).sum().backward()
    calls = [(row["op"], row["module"]) for row in rows("log")]
    assert calls == [call for call in [("double", "1"), ("halve", "1 (backward)")] if ops in ("all", call[0])]
