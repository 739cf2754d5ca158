"""Credentials reach no file and no message, and an object's texts reach none unless values are kept."""

import dataclasses
from pathlib import Path

import numpy as np
import pytest

import optrace
from support import cli, python, record, write

PROGRAM = """
    import collections, dataclasses, os, numpy as np, optrace

    Login = collections.namedtuple("Login", "user password")

    @dataclasses.dataclass
    class Config:
        hf_token: str = "SECRET_field"
        activation: str = "silu"

    class Model:
        def __init__(self):
            self.api_key = "SECRET_attribute"
            self.copy = "v1/SECRET_attribute"
            self.config = Config()
            self.credentials = {"SECRET_name": ["SECRET_nested"]}
            self.command = ["train", "--token", "SECRET_option", "--wandb.api_key=SECRET_joined"]
            self.history = ["PRIVATE notes on a visit"]
            self.answers = {"a PRIVATE question": 1}

        @optrace.op(meta={"auth": "SECRET_meta"})
        def forward(self, x, *others, password="SECRET_default", **options):
            if options.get("fails"):
                raise ValueError(f"{self.api_key!r} or {os.environ['MY_TOKEN']} is bad; try secret=SECRET_message")
            return x, self.api_key, {"accessToken": "SECRET_result"}

    def bad_hints(): raise KeyError("SECRET_warning")

    headers = [("Authorization", "Basic SECRET_pair")]
    others = Login("me", b"SECRET_bytes"), "https://me:SECRET_url@localhost/", {"X-Api-Key": "SECRET_header"}
    Model().forward(np.ones(2), *others, headers=headers, client_secret="SECRET_keyword")
    optrace.op("hinted", args=bad_hints)(lambda: None)()
    try:
        Model().forward(np.ones(2), fails=True)
    except ValueError:
        pass
"""


@pytest.mark.parametrize(("mode", "log"), [(1, ""), (2, "log.jsonl"), (3, "log.jsonl"), (3, "")])
def test_no_file_or_message_has_a_secret(mode, log):
    program = write("program.py", PROGRAM)
    done = python(program, "SECRET_argument", GEN_CASE=mode, GEN_CASE_LOG=log, MY_TOKEN="SECRET_variable")
    program.unlink()
    if mode != 3:
        cli("report", "-o", "report.html")
    files = [path for path in Path().rglob("*") if path.is_file()]
    written = done.stderr + "".join(path.read_text(errors="replace") for path in files)
    assert "SECRET" not in written
    assert b"SECRET".hex() not in written
    assert ("PRIVATE" in written) == (mode == 2)
    assert "silu" in written
    assert "withheld credential" in written


@pytest.mark.parametrize(
    "name", ["api_key", "OPENAI_API_KEY", "apiKey", "hf_token", "token", "db_password", "aws_secret_access_key"]
)
def test_a_credential_is_known_by_its_name(name):
    assert "abc123" not in record(lambda **options: None, **{name: "abc123"}).path.read_text()


@pytest.mark.parametrize("name", ["key", "cache_key", "pad_token", "eos_token", "tokens", "tokenizer", "author"])
def test_other_names_keep_their_strings(name):
    assert record(lambda **options: None, **{name: "abc123"}).record.kwargs == {name: "abc123"}


@dataclasses.dataclass
class Layer:
    api_key: str = "abc123"
    pattern: str = "b h d -> b (h d)"
    pad_token: str = "<|pad|>"


def test_settings_are_kept_and_only_a_call_that_needs_a_credential_is_skipped():
    case = record(lambda layer, x: x, Layer(), np.ones(2), mode=1)
    fields = case.record.args[0]["fields"]
    assert (fields["pattern"], fields["pad_token"]) == (Layer.pattern, Layer.pad_token)
    assert optrace.check(case, lambda layer, x: x, ref=lambda layer, x: x).status == "pass"
    verdict = optrace.check(case, lambda layer, x: "Bearer " + layer.api_key)
    assert verdict.status == "skipped"
    assert "Arg(real=True)" in verdict.reason


def test_a_hint_keeps_a_credential():
    hints = {"layer.api_key": optrace.Arg(real=True)}
    text = record(optrace.op(args=hints)(lambda layer, token: 1), Layer(), "xyz789").path.read_text()
    assert "abc123" in text
    assert "xyz789" not in text


def test_a_layer_that_is_named_like_a_credential_replays():
    torch = pytest.importorskip("torch")
    model = torch.nn.ModuleDict({"token": torch.nn.Linear(2, 2)})

    def embed(model, x):
        return model["token"](x)

    assert optrace.check(record(embed, model, torch.ones(2)), embed).status == "pass"
