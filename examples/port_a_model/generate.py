"""Someone else's model, with no optrace in it. `--tiny` builds a small one from a config, with no download."""

import sys

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, LlamaConfig

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"

if "--tiny" in sys.argv:
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 4, "num_key_value_heads": 2}
    model = AutoModelForCausalLM.from_config(LlamaConfig(vocab_size=99, num_hidden_layers=2, **sizes), dtype="bfloat16")
    print(model.generate(torch.tensor([[5, 6, 7, 8, 9]]), max_new_tokens=3, do_sample=False))
else:
    tokenizer = AutoTokenizer.from_pretrained(NAME)
    model = AutoModelForCausalLM.from_pretrained(NAME, dtype="bfloat16")
    prompt = tokenizer("The capital of France is", return_tensors="pt")
    print(tokenizer.decode(model.generate(**prompt, max_new_tokens=3, do_sample=False)[0]))
