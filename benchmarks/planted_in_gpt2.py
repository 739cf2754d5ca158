"""Plant a fault in one layer of distilgpt2, and see whether `diff` and `log --nan` name that call and no other."""

import argparse
import json
import subprocess
import sys
import tempfile
from collections import Counter
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import AutoModelForCausalLM, AutoTokenizer, logging

import optrace

MODEL = "distilbert/distilgpt2"
TEXTS = ["A kernel is wrong, slow or crashes, but only inside a real model.", "This one is padded."]
BLAMED = ("cause", "inputs", "random", "unexplained")


class Fault(NamedTuple):
    name: str
    module: str
    op: str
    damage: Callable[[torch.Tensor], object]


class Run(NamedTuple):
    dtype: torch.dtype = torch.float32
    faults: tuple[Fault, ...] = ()
    attention: str = "eager"


ADDMM = "aten.addmm.default"
SCALED = Fault("0.1% too large", "transformer.h.3.mlp.c_fc", ADDMM, lambda y: y.mul_(1.001))
STALE = Fault("one stale element", "transformer.h.1.attn.c_proj", ADDMM, lambda y: y[5, 7].zero_())
NORM = Fault("0.01% too large", "transformer.h.0.ln_2", "aten.native_layer_norm.default", lambda y: y.mul_(1.0001))
TAIL = Fault("last 8 columns unwritten", "transformer.h.4.mlp.c_fc", ADDMM, lambda y: y[:, -8:].zero_())
NAN = Fault("one NaN", "transformer.h.2.mlp.c_fc", ADDMM, lambda y: y[3, 5].fill_(torch.nan))
INF = Fault("one +Inf", "transformer.h.4.attn.c_attn", ADDMM, lambda y: y[3, 5].fill_(torch.inf))
LOW = Fault("one -Inf", "transformer.h.1.mlp.c_proj", ADDMM, lambda y: y[3, 5].fill_(-torch.inf))

DIFFS = [
    Run(),
    *(Run(faults=(fault,)) for fault in (SCALED, STALE, NORM, TAIL, NAN)),
    *(Run(torch.float64, faults) for faults in ((), (SCALED,), (STALE,))),
]
# Rounding is coarse enough here to hide a fault, and float16 really overflows, so these are shown and not scored.
PORTS = [Run(dtype, faults) for dtype in (torch.float16, torch.bfloat16) for faults in ((), (TAIL,))]
NANS = [Run(faults=f, attention=attention) for attention in ("eager", "sdpa") for f in ((), (NAN,), (INF,), (LOW,))]


class Saboteur(TorchDispatchMode):
    """Lies below optrace's hook, where a faulty kernel would."""

    def __init__(self, model: torch.nn.Module, faults: tuple[Fault, ...]) -> None:
        super().__init__()
        self.armed: dict[str, Fault] = {}
        for fault in faults:
            model.get_submodule(fault.module).register_forward_pre_hook(
                lambda *_, f=fault: self.armed.update({f.op: f})
            )

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        if fault := self.armed.pop(str(func), None):
            fault.damage(result[0] if isinstance(result, tuple) else result)
        return result


def record(run: Run, folder: str) -> None:
    tokenizer = AutoTokenizer.from_pretrained(MODEL, pad_token="<|endoftext|>")
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=run.dtype, attn_implementation=run.attention)
    batch = tokenizer(TEXTS, padding=True, return_tensors="pt")
    with torch.no_grad(), Saboteur(model, run.faults), optrace.capture(2, dir=folder, hooks=["torch"]):
        model(**batch)


def ask(*arguments: str) -> list[dict]:
    done = subprocess.run([sys.executable, "-m", "optrace", *arguments, "--json"], stdout=subprocess.PIPE)
    return json.loads(done.stdout)


def calls(rows: list[dict]) -> str:
    return "; ".join(f"{row['op']} in {row['module']}" for row in rows) or "nothing"


def report(command: str, run: Run, named: list[dict], rest: str = "") -> bool:
    planted = "; ".join(f"{fault.name} in {fault.module}" for fault in run.faults) or "nothing"
    print(f"| {command} | {run.dtype}, {run.attention} | {planted} | {calls(named)} | {rest} |", flush=True)
    return [(row["module"], row["op"]) for row in named] == [(fault.module, fault.op) for fault in run.faults]


def try_diff(baseline: str, run: Run) -> bool:
    with tempfile.TemporaryDirectory() as folder:
        record(run, folder)
        rows = ask("diff", baseline, folder)
    named = [row for row in rows if row["status"] in BLAMED]
    rest = [f"{n} {status}" for status, n in Counter(row["status"] for row in rows).items() if status not in BLAMED]
    if rows and not named:
        rest.append(f"most at {calls([max(rows, key=lambda row: row['output_error'] - row['input_error'])])}")
    return report("diff", run, named, ", ".join(rest))


def try_nan(run: Run) -> bool:
    with tempfile.TemporaryDirectory() as folder:
        record(run, folder)
        return report("log --nan", run, ask("log", folder, "--nan"))


def main() -> None:
    argparse.ArgumentParser(prog="python -m benchmarks.planted_in_gpt2", description=__doc__).parse_args()
    torch.set_num_threads(1)
    logging.disable_progress_bar()
    print("| Command | Second run | Planted | Named | Other calls |\n|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as baseline:
        record(Run(), baseline)
        results = [*map(try_nan, NANS), *(try_diff(baseline, run) for run in DIFFS)]
        for run in PORTS:
            try_diff(baseline, run)
    print(f"\nIn float32 and float64, {sum(results)} of {len(results)} runs named what was planted and nothing else.")
    sys.exit(not all(results))


if __name__ == "__main__":
    main()
