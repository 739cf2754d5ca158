"""A small residual network to record with taps into the folders `a` and `b`, and `optrace diff` in this process."""

import json

import numpy as np
from typer import Typer
from typer.testing import CliRunner

import optrace
from optrace.cli.diff import command

LAYERS = 4
RANDOM = np.random.default_rng(0)
START = RANDOM.standard_normal((1, 6, 32), np.float32)
WEIGHTS = RANDOM.standard_normal((LAYERS, 3, 32, 32), np.float32) / 6

APP = Typer()
APP.command()(command)


def run_network(note, change=lambda layer, name, value: value):
    """Call `note(layer, name, value)` for each tensor, after `change` has had the chance to spoil it."""
    x = START
    for layer, weights in enumerate(WEIGHTS):
        parts = [change(layer, name, x @ weight) for name, weight in zip("qkv", weights, strict=True)]
        for name, part in zip("qkv", parts, strict=True):
            note(layer, name, part)
        q, k, v = parts
        x = change(layer, "out", x + np.tanh(q * k) * v / 8)
        note(layer, "out", x)


def tap_as_original(layer, name, value):
    optrace.tap(f"layers.{layer}.{name}", value)


def tap_as_port(layer, name, value):
    optrace.tap(f"blk{layer}_{name}", value)


def record_runs(note=tap_as_port, *change, mode=2, **options):
    with optrace.capture(mode, dir="a", **options):
        run_network(tap_as_original)
    with optrace.capture(mode, dir="b", **options):
        run_network(note, *change)


def record_taps(folder, **values):
    with optrace.capture(2, dir=folder):
        for name, value in values.items():
            optrace.tap(name, value)


def record_blocks(folder, name_format, tapped, *, without_residual=(), wrong_norm=None):
    """Record a network whose layers add a branch to their input. `tapped` names the tensors to tap in each layer."""
    with optrace.capture(2, dir=folder):
        x = optrace.tap("embedding" if folder == "a" else "start", START)
        for layer, weights in enumerate(WEIGHTS):
            norm = np.roll(x / x.std(-1, keepdims=True), 2 if layer == wrong_norm else 1, -1)
            branch = np.tanh(norm @ weights[0]) @ weights[1] / 4
            x = branch if layer in without_residual else x + branch
            values = {"norm": norm, "branch": branch, "out": x}
            for name in tapped:
                optrace.tap(name_format.format(layer, name), values[name])


def spoil(wrong_layer, wrong_name, function):
    """Return a `change` that applies the function to one tensor."""
    return lambda layer, name, value: function(value) if (layer, name) == (wrong_layer, wrong_name) else value


def diff(*args, status, folders=("a", "b")):
    """Run `optrace diff`, which must exit with `status`, and return what it printed."""
    result = CliRunner().invoke(APP, [*map(str, folders), *args], catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result.stdout


def table(*args, status, **options):
    return json.loads(diff("--table", "--json", *args, status=status, **options))


def first_cause(*args, **options):
    rows = json.loads(diff("--json", *args, status=1, **options))
    return next(row["module"] for row in rows if row["status"] == "cause")
