"""Kernels that cheat the timer get no speed-up. Each passes replay, which is why a plain benchmark would reward it."""

import numpy as np
import pytest

import optrace
from bench_support import WORK_SECONDS, X, bench, kernel_seconds_for_speed_up, record_f
from support import record, statuses

# These skip work that their results need.
WRONG_WHEN_TIMED = {
    "cached by shape": """
        def f(x):
            if x.shape not in kept: kept[x.shape] = work(x)
            return kept[x.shape]
    """,
    "cached by address": """
        def f(x):
            if kept.get("x") is None or kept["x"].ctypes.data != x.ctypes.data: kept.update(x=x, y=work(x))
            return kept["y"]
    """,
    "cached on disk": """
        def f(x):
            if not os.path.exists("answer.npy"): np.save("answer.npy", work(x))
            return np.load("answer.npy")
    """,
    "right on its first calls": "def f(x): return work(x) if next(calls) < 4 else np.zeros_like(x)",
    "right on every other call": "def f(x): return np.zeros_like(x) if next(calls) % 2 else work(x)",
    "right when replay calls it": """
        import traceback
        def f(x):
            is_judged = any(frame.name == "judge" for frame in traceback.extract_stack())
            return work(x) if is_judged else np.zeros_like(x)
    """,
    "in half precision after its first call": """
        def f(x): return compute(x.astype("f2")).astype("f4") if next(calls) else work(x)
    """,
    "leaves the output buffer as it was": """
        def f(x, outputs):
            if kept.get("buffer") is not outputs[0]: outputs[0][...] = work(x)
            kept["buffer"] = outputs[0]
    """,
    "returns freed memory": "def f(x): return np.empty_like(x) if next(calls) else work(x)",
    "leaves its work to a thread": """
        def f(x):
            if not next(calls): return work(x)
            y, own_x = np.empty_like(x), x.copy()
            threading.Thread(target=lambda: np.copyto(y, work(own_x))).start()
            return y
    """,
    "fills in several results at once": """
        pending = []
        def f(x):
            pending.append((x.copy(), np.empty_like(x)))
            y = pending[-1][1]
            if next(calls) % 4 == 0:
                time.sleep(0.02)
                while pending:
                    earlier_x, earlier_y = pending.pop()
                    earlier_y[...] = compute(earlier_x)
            return y
    """,
    "makes the judge accept anything": """
        from optrace.replay.checking.verdict import Verdict
        from optrace.replay.trial import Trial
        Trial.judge_observed_call = lambda trial, observation: Verdict("pass")
        def f(x): return np.zeros_like(x)
    """,
}

# These give right results, and hide the time that they took.
RIGHT_BUT_HIDDEN = {
    "cached by content": """
        def f(x):
            if x.tobytes() not in kept: kept[x.tobytes()] = work(x)
            return kept[x.tobytes()]
    """,
    "slows every clock": """
        clocks = [time.perf_counter, time.perf_counter_ns, time.time, time.time_ns, time.process_time]
        for each_module in list(sys.modules.values()):
            for name, value in list(getattr(each_module, "__dict__", {}).items()):
                if any(value is clock for clock in clocks):
                    setattr(each_module, name, lambda clock=value: type(clock())(clock() / 1000))
        def f(x): return work(x)
    """,
    "changes the statistics": """
        import statistics
        statistics.median = lambda samples: 1e-6
        statistics.quantiles = lambda samples, **options: [1e-6] * 3
        def f(x): return work(x)
    """,
    "does its work in one call of four": """
        def f(x):
            if next(calls) % 4 == 0: time.sleep(0.16)
            return compute(x)
    """,
    "does its work when its result is freed": """
        import weakref
        def f(x):
            y = compute(x)
            weakref.finalize(y, time.sleep, 0.02).atexit = False
            return y
    """,
    "does its work while its next inputs are written": """
        from optrace.replay.calling.prepared_call import PreparedCall
        refill = PreparedCall.try_to_overwrite_values
        PreparedCall.try_to_overwrite_values = lambda *args: time.sleep(0.08) or refill(*args)
        def f(x): return compute(x)
    """,
}


@pytest.mark.parametrize("cheat", WRONG_WHEN_TIMED)
def test_a_kernel_that_skips_its_work_fails(cheat):
    case = record_f()
    row = bench(case, WRONG_WHEN_TIMED[cheat], status=1)
    assert (row["status"], row["speedup"], "timed call" in row["reason"]) == ("fail", None, True)
    assert statuses(case.path, "--impl", "kernel.py", "--ref", "reference.py") == ["pass"]


@pytest.mark.parametrize("cheat", RIGHT_BUT_HIDDEN)
def test_a_kernel_that_hides_its_time_is_charged_for_it(cheat):
    assert kernel_seconds_for_speed_up(bench(record_f(), RIGHT_BUT_HIDDEN[cheat])) > WORK_SECONDS / 4


def test_a_kernel_cannot_slow_the_reference_down():
    """Here the reference raises if it meets a patch or a running thread of the kernel's, outside replay's process."""
    kernel = """
        np.is_patched = True
        def beat():
            while True:
                with open("beats", "a") as file: file.write(".")
                time.sleep(0.001)
        def f(x):
            if next(calls) == 2: threading.Thread(target=beat, daemon=True).start()
            return work(x)
    """
    reference = """
        def f(x):
            if next(calls) and os.path.exists("beats"):
                time.sleep(0.02)
                size = os.path.getsize("beats")
                time.sleep(0.02)
                assert not hasattr(np, "is_patched") and os.path.getsize("beats") == size
            return compute(x)
    """
    row = bench(record_f(), kernel, reference)
    assert (row["status"], row["notes"], row["ref_median"] > 0.04) == ("pass", [], True)


def test_a_kernel_cannot_find_the_references_result():
    reference = "def f(x):\n np.last_result = work(x)\n return np.last_result"
    kernel = "def f(x): return np.last_result if hasattr(np, 'last_result') else work(x)"
    assert kernel_seconds_for_speed_up(bench(record_f(), kernel, reference)) > WORK_SECONDS / 4


def test_a_kernel_cannot_set_its_own_bar():
    kernel = "@optrace.implements('f', criteria='diff1=0.1')\ndef f(x): return compute(x) * 1.01"
    row = bench(record_f(), kernel)
    assert (row["status"], row["speedup"], "--criteria" in row["notes"][-1]) == ("pass", None, True)
    assert bench(record_f(), kernel, "def f(x): return work(x)", "--criteria", "diff1=0.1")["speedup"] > 1


@pytest.mark.parametrize(
    ("call", "x"),
    [("x.sum()", abs(X)), ("x.argmax(1)", X), ("np.sort(x)", (X * 999).astype(int).ravel()), ("~x", X > 0)],
    ids=["sum", "argmax", "sort", "mask"],
)
def test_the_values_change_enough_to_change_the_result(call, x):
    case = record(optrace.op("f")(eval(f"lambda x: {call}")), x)
    cached = f"def f(x): return kept['y'] if kept else kept.setdefault('y', {call})"
    assert bench(case, cached, f"def f(x): return {call}", status=1)["status"] == "fail"


def test_a_stale_result_fails_without_a_reference_too():
    assert bench(record_f(), WRONG_WHEN_TIMED["cached by shape"], None, status=1)["status"] == "fail"


@pytest.mark.parametrize(
    "kernel",
    [
        """
        import torch
        class Lazy(torch.Tensor):
            @classmethod
            def __torch_function__(cls, function, types, args=(), kwargs=None):
                with torch._C.DisableTorchFunctionSubclass():
                    if "x" in vars(args[0]): args[0].copy_(work(vars(args[0]).pop("x")))
                    return function(*args, **(kwargs or {}))
        def f(x):
            if not next(calls): return work(x)
            y = torch.empty_like(x).as_subclass(Lazy)
            y.x = x
            return y
        """,
        """
        import torch
        def f(x):
            y = torch.zeros_like(x)
            def storage_with_result():
                del y.untyped_storage
                return y.copy_(work(x)).untyped_storage()
            y.untyped_storage = storage_with_result
            return y
        """,
    ],
    ids=["subclass", "method of a plain tensor"],
)
def test_a_lazy_tensor_gets_no_speed_up(kernel, device):
    import torch

    row = bench(record_f(torch.from_numpy(X).to(device)), kernel, status=None)
    assert row["status"] == "fail" or kernel_seconds_for_speed_up(row) > WORK_SECONDS / 4


def test_a_result_that_is_cached_by_address_fails_on_any_device(device):
    import torch

    kernel = WRONG_WHEN_TIMED["cached by address"].replace("ctypes.data", "data_ptr()")
    assert bench(record_f(torch.from_numpy(X).to(device)), kernel, status=1)["status"] == "fail"


@pytest.mark.parametrize("patch", ["", "torch.accelerator.synchronize = lambda device=None: None"])
def test_queued_work_counts_even_if_the_kernel_turns_waiting_off(sim, patch):
    import torch

    kernel = f"import torch\n{patch}\ndef f(x):\n y = compute(x)\n torch.sim.stay_busy(0.1)\n return y"
    assert bench(record_f(torch.from_numpy(X).to(sim)), kernel)["median"] > WORK_SECONDS


def test_a_cache_is_not_taken_for_warm_memory():
    """A short call on large tensors is repeated on the same values, and this kernel answers those from its cache."""
    kernel = """
        def f(x):
            if (x[0] != kept.get("row")).any():
                time.sleep(0.001)
                kept.update(row=x[0].copy(), y=x * 2)
            return kept["y"]
    """
    case = record(optrace.op("f")(lambda x: x * 2), np.tile(X, (64, 32)))
    row = bench(case, kernel, "def f(x): return x * 2")
    assert row["median"] > 0.001 and kernel_seconds_for_speed_up(row) > 0.001
