"""Capture real models with the dispatcher hook, and replay what was captured in a new process.

    python -m benchmarks.models [--tiny]

It downloads three published models, unless `--tiny` builds small ones from their configs.
"""

import argparse
import copy
import json
import subprocess
import sys
import tempfile
from collections import Counter

import torch
import transformers as hf

import optrace

TINY = {
    "distilbert/distilgpt2": hf.GPT2Config(n_layer=1, n_embd=16, n_head=2, vocab_size=999),
    "HuggingFaceTB/SmolLM2-135M-Instruct": hf.LlamaConfig(
        num_hidden_layers=1, hidden_size=16, intermediate_size=32, num_attention_heads=2, vocab_size=999
    ),
    "microsoft/resnet-50": hf.ResNetConfig(embedding_size=8, hidden_sizes=[8, 16], depths=[1, 1]),
}


def generate(model):
    prompt = torch.tensor([[464, 318, 257, 922, 110]])
    options = {"do_sample": False, "output_logits": True, "return_dict_in_generate": True, "pad_token_id": 0}
    output = model.eval().generate(prompt, max_new_tokens=8, use_cache=True, **options)
    return [output.sequences, *output.logits]


def train(model):
    optimiser = torch.optim.SGD(model.train().parameters(), lr=0.01, momentum=0.9)
    size = 224 if sum(model.config.depths) > 2 else 32
    output = model(torch.randn(2, 3, size, size), labels=torch.tensor([0, 1]))
    output.loss.backward()
    optimiser.step()
    return [output.logits, *model.state_dict().values(), *(parameter.grad for parameter in model.parameters())]


def check(name, model, step, mode):
    with tempfile.TemporaryDirectory() as folder:
        results = []
        for active in (0, mode):
            fresh = copy.deepcopy(model)
            torch.manual_seed(0)
            with optrace.capture(active, dir=folder, hooks=["torch"]):
                results.append(step(fresh))
        identical = all(map(torch.equal, *results))
        command = [sys.executable, "-m", "optrace", "replay", folder, "--json"]
        rows = json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=False).stdout)
    others = [row for row in rows if row["status"] != "pass" and not row["reason"].startswith("its result is random")]
    print(f"{name}, mode {mode}: {'identical' if identical else 'CHANGED'}; {dict(Counter(r['status'] for r in rows))}")
    for row in others:
        print(" ", row["status"], row["id"], row["reason"])
    return identical and not others


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tiny", action="store_true")
    tiny, passed = parser.parse_args().tiny, True
    for name, config in TINY.items():
        kind, step = (
            (hf.AutoModelForImageClassification, train) if "resnet" in name else (hf.AutoModelForCausalLM, generate)
        )
        dtype = torch.float32 if step is train else torch.bfloat16
        model = kind.from_config(config, dtype=dtype) if tiny else kind.from_pretrained(name, dtype=dtype)
        passed &= all([check(name, model, step, mode) for mode in (1, 2)])  # noqa: C419 - run both
    sys.exit(not passed)


if __name__ == "__main__":
    main()
