"""GPT-2 as transformers has it, with no optrace in it.

    python original.py FOLDER [--tiny]

It saves the weights and a prompt in FOLDER for the port, and runs the prompt. `--tiny` makes up a small model, with no
download.
"""

import sys
from pathlib import Path

import numpy as np
import torch
from transformers import AutoTokenizer, GPT2Config, GPT2LMHeadModel

NAME = "distilbert/distilgpt2"

if "--tiny" in sys.argv:
    torch.manual_seed(0)
    sizes = {"vocab_size": 99, "n_embd": 48, "n_layer": 6, "n_head": 4}
    model = GPT2LMHeadModel(GPT2Config(**sizes, initializer_range=0.15, bos_token_id=0, eos_token_id=0)).eval()
    for bias in (weight for name, weight in model.named_parameters() if name.endswith("bias")):
        torch.nn.init.normal_(bias, std=0.1)
    tokens = torch.randint(99, (1, 9))
else:
    model = GPT2LMHeadModel.from_pretrained(NAME)
    tokens = AutoTokenizer.from_pretrained(NAME)("The capital of France is the city of", return_tensors="pt").input_ids

folder = Path(sys.argv[1])
folder.mkdir(parents=True, exist_ok=True)
weights = {name: weight.numpy() for name, weight in model.transformer.state_dict().items()}
np.savez(folder / "gpt2.npz", tokens=tokens[0].numpy(), heads=model.config.n_head, **weights)

with torch.no_grad():
    print("next token:", int(model(tokens).logits[0, -1].argmax()))
