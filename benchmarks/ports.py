"""Check `optrace diff` on pretrained models: a port of DistilBERT, eager attention against SDPA, bfloat16 and int8.

    python -m benchmarks.ports [bert] [attention] [bfloat16] [int8]

The port is in NumPy. It runs one sequence with no batch axis, padded to 16 tokens, and has three taps a layer, all
under names that repeat. It runs in float32, and with every intermediate result rounded to bfloat16.
"""

import json
import math
import shutil
import subprocess
import sys
import tempfile
from contextlib import chdir

import ml_dtypes
import numpy as np
import torch
from scipy.special import erf
from transformers import AutoModel, AutoModelForCausalLM, AutoTokenizer

import optrace
from optrace.recording import summary

TEXT = "The quick brown fox jumps over the lazy dog."
PADDED_LENGTH = 16
BERT_BUGS = {"eps": 1, "tanh gelu": 2, "no padding mask": 0, "no scale": 3, "relu": 4, "no residual": 5}  # their layers


def record(model, tokens):
    """Record a call of the model in a new folder, and return that folder."""
    folder = tempfile.mkdtemp(dir=".")
    with torch.no_grad(), optrace.capture(2, dir=folder, hooks=["modules"]):
        model(tokens)
    return folder


def report(title, a, b):
    """Print a row about two recorded runs, and delete the second."""
    command = [sys.executable, "-m", "optrace", "diff", a, b, "--table", "--json"]
    done = subprocess.run(command, capture_output=True, text=True)
    shutil.rmtree(b)
    rows = json.loads(done.stdout)
    cause = next((row["module"] for row in rows if row["status"] == "cause"), "-")
    steepest, second = sorted(rows, key=lambda row: -row["growth"])[:2]
    growths = f"{steepest['module']} ({steepest['growth']:.3g}, next {second['growth']:.3g})"
    print(f"| {title} | {done.returncode} | {len(rows)} | {cause} | {growths} |", flush=True)


def run_bert_port(weights, tokens, dtype, bug):
    def rounded(x):
        return x.astype(dtype).astype(np.float32)

    def dense(x, name):
        return rounded(x @ weights[f"{name}.weight"].T + weights[f"{name}.bias"])

    def norm(x, name, eps=1e-12):
        unit = (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + eps)
        return rounded(unit * weights[f"{name}.weight"] + weights[f"{name}.bias"])

    padded = np.pad(tokens, (0, PADDED_LENGTH - len(tokens)))
    x = weights["embeddings.word_embeddings.weight"][padded]
    x = norm(x + weights["embeddings.position_embeddings.weight"][:PADDED_LENGTH], "embeddings.LayerNorm")
    for layer in range(6):
        prefix = f"transformer.layer.{layer}"
        fault = bug if BERT_BUGS.get(bug) == layer else None
        qkv = np.stack([dense(x, f"{prefix}.attention.{part}_lin").reshape(-1, 12, 64) for part in "qkv"], 2)
        optrace.tap("heads", qkv.astype(dtype))  # tokens, heads, the three parts, features
        scores = np.einsum("qhd,khd->hqk", qkv[:, :, 0], qkv[:, :, 1]) / (1 if fault == "no scale" else 8)
        if fault != "no padding mask":
            scores[..., len(tokens) :] = -np.inf
        odds = np.exp(scores - scores.max(-1, keepdims=True))
        mixed = rounded(np.einsum("hqk,khd->qhd", rounded(odds / odds.sum(-1, keepdims=True)), qkv[:, :, 2]))
        x = x + dense(mixed.reshape(PADDED_LENGTH, -1), f"{prefix}.attention.out_lin")
        x = norm(rounded(x), f"{prefix}.sa_layer_norm", 1e-5 if fault == "eps" else 1e-12)
        optrace.tap("middle", x.astype(dtype))
        hidden = rounded(activate(dense(x, f"{prefix}.ffn.lin1"), fault))
        x = dense(hidden, f"{prefix}.ffn.lin2") + (0 if fault == "no residual" else x)
        x = norm(rounded(x), f"{prefix}.output_layer_norm")
        optrace.tap("state", x.astype(dtype))


def activate(x, fault):
    if fault == "relu":
        return np.maximum(x, 0)
    if fault == "tanh gelu":
        return x * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))) / 2
    return x * (1 + erf(x / math.sqrt(2))) / 2


def bert():
    name = "distilbert/distilbert-base-uncased"
    model = AutoModel.from_pretrained(name)
    tokens = AutoTokenizer.from_pretrained(name)(TEXT, return_tensors="pt").input_ids
    original = record(model, tokens)
    for dtype in (np.float32, ml_dtypes.bfloat16):
        weights = {key: value.numpy().astype(dtype).astype(np.float32) for key, value in model.state_dict().items()}
        for bug in (None, *BERT_BUGS):
            folder = tempfile.mkdtemp(dir=".")
            with optrace.capture(2, dir=folder):
                run_bert_port(weights, tokens[0].numpy(), dtype, bug)
            title = "sound" if bug is None else f"{bug} in layer {BERT_BUGS[bug]}"
            report(f"DistilBERT port, {np.dtype(dtype).name}, {title}", original, folder)


def load_smollm(**options):
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    tokens = AutoTokenizer.from_pretrained(name)(TEXT, return_tensors="pt").input_ids
    return AutoModelForCausalLM.from_pretrained(name, **options), tokens


def attention():
    for dtype in ("float32", "bfloat16"):
        model, tokens = load_smollm(dtype=dtype)
        model.set_attn_implementation("eager")
        eager = record(model, tokens)
        model.set_attn_implementation("sdpa")
        report(f"SmolLM2, {dtype}, eager against SDPA", eager, record(model, tokens))
        shutil.rmtree(eager)


def bfloat16():
    model, tokens = load_smollm(dtype="float32")
    original = record(model, tokens)
    model, tokens = load_smollm(dtype="bfloat16")
    report("SmolLM2, bfloat16 against float32", original, record(model, tokens))
    model.model.layers[12].mlp.up_proj.weight.data *= 1.2
    report("SmolLM2, bfloat16, model.layers.12.mlp.up_proj 20% too large", original, record(model, tokens))


def int8():
    model, tokens = load_smollm(dtype="float32")
    original = record(model, tokens)
    matrices = {name: weight.data for name, weight in model.named_parameters() if "_proj" in name}
    for weight in matrices.values():
        scale = weight.abs().amax(1, keepdim=True) / 127
        weight.copy_((weight / scale).round() * scale)
    report("SmolLM2, int8, sound", original, record(model, tokens))
    for name in ("model.layers.7.self_attn.v_proj", "model.layers.20.mlp.down_proj"):
        matrices[f"{name}.weight"] *= 1.25
        folder = record(model, tokens)
        matrices[f"{name}.weight"] /= 1.25
        report(f"SmolLM2, int8, the scales of {name} 25% too large", original, folder)


def main():
    print("| Runs | Exit status | Pairs | First cause | Largest growth |\n|---|---|---|---|---|")
    checks = {"bert": bert, "attention": attention, "bfloat16": bfloat16, "int8": int8}
    for name in sys.argv[1:] or checks:
        with tempfile.TemporaryDirectory() as folder, chdir(folder):
            checks[name]()
    summary.cancel()


if __name__ == "__main__":
    main()
