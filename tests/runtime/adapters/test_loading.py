"""A framework that is too old for its adapter. The installed one stands in for it, under an older version number."""

import re
import tomllib

import pytest

import optrace
from support import ROOT, cli, python, rows, write

EXTRAS = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]

CALLS = """
import numpy, {framework}
{framework}.__version__ = {version!r}
import optrace

@optrace.op
def of_framework(x):
    return x

@optrace.op
def of_numpy(x):
    return x

if __name__ == "__main__":
    of_framework({tensor})
    of_numpy(numpy.ones(3))
"""
TENSORS = {"torch": "torch.ones(3)", "jax": "jax.numpy.ones(3)"}


def minimum_of(framework):
    pytest.importorskip(framework)
    return re.search(rf"{framework}>=([\d.]+)", " ".join(EXTRAS[framework]))[1]


def message_for(framework):
    return f"optrace needs {framework} {minimum_of(framework)} or newer, and this is {framework} 0.1.2"


def program(framework, version):
    return write("model.py", CALLS.format(framework=framework, version=version, tensor=TENSORS[framework]))


@pytest.mark.parametrize("framework", TENSORS)
def test_capture_names_the_version_needed_and_still_records_other_frameworks(framework):
    assert message_for(framework) in python(program(framework, "0.1.2"), GEN_CASE=2).stderr
    assert [case.op for case in optrace.load()] == ["of_numpy"]


def test_a_vendors_build_of_the_minimum_version_is_accepted():
    python(program("torch", minimum_of("torch") + ".0a0+git1234"), GEN_CASE=2)
    assert len(optrace.load()) == 2


def test_the_hook_and_replay_name_the_version_needed():
    expected = message_for("torch")
    script = write("model.py", "import torch\ntorch.ones(3).exp()")
    cli("run", "--mode", 2, "--hook", "torch", "--ops", "aten.exp", script)
    write("old/sitecustomize.py", "import torch\ntorch.__version__ = '0.1.2'")
    (row,) = rows("replay", status=2, PYTHONPATH="old")
    assert row["reason"] == expected
    hooking = "import optrace\nwith optrace.capture(2, hooks=['torch']): pass"
    assert expected in python("-c", hooking, check=False, PYTHONPATH="old").stderr


def test_decorating_a_kernel_names_the_version_of_triton_needed_and_the_program_goes_on():
    expected = message_for("triton")
    source = "import optrace, triton\ntriton.__version__ = '0.1.2'\n@optrace.op\n@triton.jit\ndef kernel(x): pass"
    assert expected in python(write("kernel.py", source)).stderr
