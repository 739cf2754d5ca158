"""Record every module call of pretrained models, and replay each on the file that defines the model.

    python -m benchmarks.layers [gpt2 llama t5 vit]

It downloads the models. The exit status is 1 if a result changes under the hook, or if any case does not pass.
"""

import argparse
import json
import multiprocessing
import subprocess
import sys
import tempfile
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import optrace

# By the name of each model's file in transformers: its checkpoint, and the class that loads that.
MODELS = {
    "gpt2": ("openai-community/gpt2", "AutoModelForCausalLM"),
    "llama": ("HuggingFaceTB/SmolLM2-135M-Instruct", "AutoModelForCausalLM"),
    "t5": ("google-t5/t5-small", "AutoModelForSeq2SeqLM"),
    "vit": ("google/vit-base-patch16-224", "AutoModelForImageClassification"),
}
NEW_TOKENS = 3


def record(name, folder):
    """Run the model with the hook and without it, and return whether its logits are identical."""
    import torch
    import transformers

    transformers.logging.disable_progress_bar()
    checkpoint, loader = MODELS[name]
    model = getattr(transformers, loader).from_pretrained(checkpoint).eval()

    @torch.no_grad()
    def logits():
        if name == "vit":
            return model(torch.randn(1, 3, 224, 224, generator=torch.manual_seed(0))).logits
        lengths = {"min_new_tokens": NEW_TOKENS, "max_new_tokens": NEW_TOKENS}
        options = {"do_sample": False, "output_logits": True, "return_dict_in_generate": True, "pad_token_id": 0}
        return torch.cat(model.generate(torch.tensor([[464, 318, 257, 922, 110]]), **lengths, **options).logits)

    with optrace.capture(2, dir=folder, hooks=["modules"]):
        recorded = logits()
    return torch.equal(recorded, logits())


def disk_megabytes(folder):
    """Return the size of the folder's files. One that has several links counts once."""
    sizes = {status.st_ino: status.st_size for status in map(Path.stat, Path(folder).rglob("*"))}
    return sum(sizes.values()) / 1e6


def check(name):
    """Print the statuses of the model's cases, and return whether all is well."""
    with tempfile.TemporaryDirectory() as folder:
        # The model's memory is freed with its process, before replay needs as much again.
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            is_identical = pool.submit(record, name, folder).result()
        size = disk_megabytes(folder)
        replay = ["replay", folder, "--json", "--jobs", "1", "--impl", f"transformers.models.{name}.modeling_{name}"]
        output = subprocess.run([sys.executable, "-m", "optrace", *replay], stdout=subprocess.PIPE, check=False).stdout
    rows = json.loads(output)
    statuses = Counter(row["status"] for row in rows)
    print(f"{MODELS[name][0]}: {'identical' if is_identical else 'CHANGED'}; {size:,.0f} MB; {dict(statuses)}")
    for row in rows:
        if row["status"] != "pass":
            print(" ", row["status"], row["id"], row["reason"])
    return is_identical and statuses.keys() == {"pass"}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", help=", ".join(MODELS))
    results = [check(name) for name in parser.parse_args().models or MODELS]
    sys.exit(not all(results))


if __name__ == "__main__":
    main()
