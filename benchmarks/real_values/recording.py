"""Records one training step with optrace, and keeps a seeded sample of its cases."""

import json
import random
import subprocess
import sys
import tempfile
from collections import defaultdict
from itertools import zip_longest

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

import optrace
from benchmarks.real_values.layer_watcher import LayerWatcher
from benchmarks.real_values.operators import FORMULAS

# Training in float16 scales the loss, or else most gradients would underflow.
_FLOAT16_LOSS_SCALE = 128
_CASES_PER_OP = 6
# This limit on the inputs and outputs of an op's sample leaves out the matmuls with a whole vocabulary.
_ELEMENTS_PER_OP = 5_000_000
_GOLDEN_RATIO = (1 + 5**0.5) / 2


def record_sample(model, batch, dtype, folder):
    """Record a training step of `model` in `dtype`, and export a sample of the cases to `folder`."""
    folder.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
        _record_step(model, batch, dtype, scratch)
        cases = _cases_in_call_order(scratch)
        sampled_paths = {case.path for case in _sample(case for case in cases if case.op in FORMULAS)}
        for case in cases:
            if case.path not in sampled_paths:
                case.path.unlink()
        _run_optrace("export", scratch, "-o", folder)


def _record_step(model, batch, dtype, folder):
    model.to(dtype).eval()  # Dropout is off, because random ops have no truth to compare with.
    for module in model.modules():
        if isinstance(module, torch.nn.BatchNorm2d):
            module.train()
    batch = tree_map_only(
        torch.Tensor, lambda tensor: tensor.to(dtype) if tensor.is_floating_point() else tensor, batch
    )
    loss_scale = _FLOAT16_LOSS_SCALE if dtype == torch.float16 else 1
    with optrace.capture(2, dir=folder, hooks=["torch"]), LayerWatcher(model) as watcher:
        loss = model(**batch).loss
        loss.backward(torch.full_like(loss, loss_scale))
    with optrace.capture(2, dir=folder):
        for layer, args in watcher.calls:
            layer(*args)


def _run_optrace(*arguments):
    command = [sys.executable, "-m", "optrace", *arguments]
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout


def _cases_in_call_order(folder):
    calls = json.loads(_run_optrace("log", folder, "--json"))
    positions = {call["id"]: position for position, call in enumerate(calls)}
    return sorted(optrace.load(folder), key=lambda case: positions[case.id])


def _sample(cases):
    """Yield a few cases of each op. Cases that compute only integers are left out."""
    cases_by_op_and_shapes = defaultdict(lambda: defaultdict(list))
    for case in cases:
        tensors = [leaf for leaf in tree_leaves((case.arguments(), case.result())) if torch.is_tensor(leaf)]
        if tensors[0].is_floating_point():
            shapes = tuple(tensor.shape for tensor in tensors)
            cases_by_op_and_shapes[case.op][shapes].append(case)
    for op, cases_by_shapes in cases_by_op_and_shapes.items():
        yield from _sample_op(cases_by_shapes, random.Random(op))


def _sample_op(cases_by_shapes, generator):
    """Return cases of one op, taking one from each group of equal shapes in turn until a limit is reached."""
    groups = []
    for shapes, cases in cases_by_shapes.items():
        size = sum(shape.numel() for shape in shapes)
        groups.append([(case, size) for case in _spread_over_depth(cases, generator)])
    generator.shuffle(groups)
    candidates = [candidate for turn in zip_longest(*groups) for candidate in turn if candidate is not None]
    sample = []
    elements_left = _ELEMENTS_PER_OP
    for case, size in candidates:
        if size <= elements_left:
            sample.append(case)
            elements_left -= size
    return sample[:_CASES_PER_OP]


def _spread_over_depth(cases, generator):
    """Reorder `cases`, which are in call order, so that the first few lie far apart."""
    start = generator.random()
    fractions = [(start + step * _GOLDEN_RATIO) % 1 for step in range(2 * len(cases))]
    indices = dict.fromkeys(int(fraction * len(cases)) for fraction in fractions)
    return [cases[index] for index in indices]
