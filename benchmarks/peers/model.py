"""What it costs to record every op while distilgpt2 generates 8 tokens, with optrace and with its peers.

Each row is a function that takes an empty folder and yields `Result`s.
"""

import itertools
import json
import multiprocessing
import os
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from functools import cache
from pathlib import Path

import numpy as np
import torch
import transformers
from optrace_adapters.torch import tensors
from torch.profiler import ExecutionTraceObserver
from torch.utils._debug_mode import DebugMode
from torch.utils._python_dispatch import TorchDispatchMode

import optrace
from benchmarks.peers.timing import Result, added, interleaved, megabytes
from optrace.recording import summary
from optrace.recording.signature import lookup, signatures
from optrace.runtime.bounded_cache import BoundedCache
from optrace.store.files import write_atomically


@cache
def distilgpt2():
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    return transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2").eval()


def generate():
    distilgpt2().generate(
        torch.tensor([[464, 318, 257, 922, 110]]), max_new_tokens=8, min_new_tokens=8, do_sample=False
    )


def generating_under(context):
    """Return a function that generates the tokens inside `context()`."""

    def run():
        with context():
            generate()

    return run


class CountingMode(TorchDispatchMode):
    """A dispatch mode that only counts calls, so its cost is the least that any dispatch mode has."""

    calls = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.calls += 1
        return func(*args, **(kwargs or {}))


class FloorMode(TorchDispatchMode):
    """The least that a crash-proof recorder does: descriptors, two appends, and a file for each new signature."""

    def __init__(self, folder):
        super().__init__()
        folder.mkdir()
        self.folder = folder
        self.log = (folder / "log").open("ab", buffering=0)
        self.known = set()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func.is_view:
            return func._op(*args, **(kwargs or {}))
        key = (func, *[tensors.locate(arg)[0] for arg in args if isinstance(arg, torch.Tensor)])
        if key not in self.known:
            self.known.add(key)
            write_atomically(f"{self.folder}/{len(self.known)}.json", bytes(500))
        self.log.write(bytes(200))
        result = func._op(*args, **(kwargs or {}))
        if isinstance(result, torch.Tensor):
            tensors.locate(result)
        self.log.write(bytes(100))
        return result


def forget_signatures():
    """Empty the recorder's caches of signatures."""
    for value in (*vars(lookup).values(), *vars(signatures).values()):
        if isinstance(value, BoundedCache):
            value.clear()


def mode_1(folder):
    """Time mode 1. Each round starts as a new process would, with an empty folder and no known signature."""

    def execution_trace():
        observer = ExecutionTraceObserver().register_callback(str(folder / "trace.json"))
        observer.start()
        generate()
        observer.stop()
        observer.unregister_callback()

    generate()
    with CountingMode() as counter:
        generate()
    new_folders = (folder / str(number) for number in itertools.count())
    peers = {"Execution Trace": execution_trace, "DebugMode": generating_under(DebugMode)}
    with_capture = generating_under(lambda: optrace.capture(1, dir=next(new_folders), hooks=["torch"]))
    floors = {"empty": generating_under(CountingMode), "floor": generating_under(lambda: FloorMode(next(new_folders)))}
    times = interleaved(25, forget_signatures, plain=generate, optrace=with_capture, **floors, **peers)
    cost = added(times, counter.calls)
    fastest = min(peers, key=cost.get)
    yield Result(f"distilgpt2, mode 1, each of {counter.calls:,} calls", cost["optrace"], fastest, cost[fastest], 1.5)
    yield Result("Its floor: descriptors, two appends, new files", cost["floor"], "the same", cost[fastest], None)
    yield Result("An empty dispatch mode", cost["empty"], "the same", cost[fastest], None)


def time_optrace(folder):
    return seconds_of(generating_under(lambda: optrace.capture(2, dir=folder, hooks=["torch"])))


def time_msprobe(folder):
    from msprobe.pytorch import PrecisionDebugger

    task = {"scope": [], "list": [], "data_mode": ["all"]}
    config = {"task": "tensor", "level": "L1", "dump_path": str(folder), "rank": [], "step": [], "tensor": task}
    (folder / "config.json").write_text(json.dumps(config))
    debugger = PrecisionDebugger(config_path=str(folder / "config.json"))

    def generate_and_dump():
        debugger.start()
        generate()
        debugger.stop()
        debugger.step()

    return seconds_of(generate_and_dump)


def seconds_of(work):
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def cost_of(time_tool, folder):
    """Return the seconds that a tool adds and the bytes that it writes.

    This needs a process of its own, since msprobe's patches to PyTorch cannot be undone.
    """
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
    plain = interleaved(3, plain=generate)["plain"]
    with tempfile.TemporaryDirectory(dir=folder) as output:
        seconds = time_tool(Path(output)) - plain
        sizes = {path.stat().st_ino: path.stat().st_size for path in Path(output).rglob("*") if path.is_file()}
    summary.cancel()
    return seconds, sum(sizes.values())


def mode_2(folder):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as pool:
        costs = list(pool.map(cost_of, [time_optrace, time_msprobe] * 3, itertools.repeat(folder)))
    optrace_seconds, optrace_bytes = np.median(costs[::2], axis=0)
    msprobe_seconds, msprobe_bytes = np.median(costs[1::2], axis=0)
    yield Result("distilgpt2, mode 2", optrace_seconds, "msprobe", msprobe_seconds, 10)
    yield Result("The same, disk", optrace_bytes, "msprobe", msprobe_bytes, 10, megabytes)
