"""The example port of GPT-2, with its planted bugs."""

import runpy
import sys

import pytest

import optrace
from pairing_support import diff, first_cause, table
from support import ROOT

BUGS = {"eps": "0.attn", "mask": "1.attn", "gelu": "2.mlp", "scale": "3.attn", "transpose": "4.attn", "bias": "5.mlp"}


def test_the_port_agrees_and_each_bug_is_blamed_on_its_layer(monkeypatch):
    pytest.importorskip("transformers")

    def record(folder, script, argument, **options):
        monkeypatch.setattr(sys, "argv", [script, "saved", argument])
        with optrace.capture(2, dir=folder, **options):
            runpy.run_path(str(ROOT / "examples/port_gpt2" / script), run_name="__main__")

    record("a", "original.py", "--tiny", hooks=["modules"])
    record("b", "port.py", "sound")
    assert "0 of 32 tensors in B" in diff("--ignore-extra", "A", status=0)
    assert {row["module"][:15] for row in table("--modules", "h.2", "--ignore-extra", "A", status=0)} == {
        "transformer.h.2"
    }
    for bug, layer in BUGS.items():
        record(bug, "port.py", bug)
        assert first_cause(folders=["a", bug]).startswith(f"transformer.h.{layer}"), bug
