"""Replaying a module's call on its class, or on a plain function."""

import functools
import json
from collections import Counter
from pathlib import Path

import pytest

import optrace
from support import ROOT, python, rows, write

torch = pytest.importorskip("torch")

from layer_support import MLP, Cache, Model, cases_of, record_modules, seeded  # noqa: E402

MODEL_FILE = ROOT / "tests/layer_support.py"


class Embedding(torch.nn.Module):
    """It has the name of the layer that it holds."""

    def __init__(self):
        super().__init__()
        self.table = torch.nn.Embedding(4, 2)
        self.first = torch.relu
        self.second = functools.partial(torch.nn.functional.gelu, approximate="tanh")

    def forward(self, ids):
        return self.second(self.first(self.table(ids)))


class Noisy(torch.nn.Module):
    def forward(self, x):
        return x + torch.randn_like(x)


@pytest.fixture
def generation():
    model, x = seeded(Model)
    cache = Cache()
    with torch.no_grad():
        return record_modules(lambda: model(model(x, cache), cache))


def count_statuses(*args, status=0):
    return Counter((row["op"], row["status"]) for row in rows("replay", *args, status=status))


def test_the_models_file_replays_every_call_and_a_changed_copy_fails_where_it_differs(generation):
    counts = count_statuses(generation, "--impl", MODEL_FILE)
    assert counts == {(op, "pass"): n for op, n in {"Model": 2, "Block": 4, "MLP": 4, "Linear": 8, "ReLU": 4}.items()}
    changed = write("changed.py", MODEL_FILE.read_text().replace(".mean(0)", ".sum(0)"))
    counts = count_statuses(generation, "--impl", changed, "--ref", MODEL_FILE, status=1)
    assert {op for op, status in counts if status != "pass"} == {"Model", "Block"}


def test_plain_functions_get_namespaces_and_nothing_else_runs(generation):
    kernels = """
        import optrace, torch

        @optrace.implements("MLP")
        def mlp(self, x):
            return torch.relu(x @ self.up.weight.T + self.up.bias) @ self.down.weight.T + self.down.bias

        @optrace.implements("Block")
        def block(self, x, cache):
            cache.keys.append(x)
            x = x + torch.cat(cache.keys).mean(0)
            return x + mlp(self.mlp, x)

        @optrace.implements("Model")
        def model(self, x, cache):
            return cache.update(x)
    """
    verdicts = rows("replay", generation, "--impl", write("mine.py", kernels))
    statuses = {(row["op"], row["status"]) for row in verdicts}
    assert statuses == {("MLP", "pass"), ("Block", "pass"), *((op, "skipped") for op in ("Model", "Linear", "ReLU"))}
    assert all("does not define or import layer_support:Cache" in r["reason"] for r in verdicts if r["op"] == "Model")


def test_a_plain_functions_mistakes_are_not_skipped(generation):
    def forgets_the_cache(self, x, cache):
        x = x + torch.cat([*cache.keys, x]).mean(0)
        return x + self.mlp.forward(x)

    block = optrace.load(generation, ops="Block")[0]
    assert "was not set" in optrace.check(block, forgets_the_cache).reason
    (row,) = rows("replay", block.path, "--impl", write("mine.py", "def Block(self, x, cache): self.mpl"), status=1)
    assert row["status"] == "error" and "did you mean mlp" in row["reason"]


def test_gradients_of_the_weights_are_judged_against_the_class():
    mlp, x = seeded(MLP)
    (case,) = optrace.load(record_modules(lambda: mlp(x)), ops="MLP")

    def wrong_backward(self, x):
        hidden = self.up(x)
        return self.down(hidden + (hidden.relu() - hidden).detach())

    assert optrace.check(case, lambda self, x: self.down(self.up(x).relu()), ref=MLP)
    verdict = optrace.check(case, wrong_backward, ref=MLP)
    assert verdict.status == "fail" and "self.up" in verdict.reason


@pytest.mark.parametrize("make", [lambda: torch.nn.LSTM(8, 2), lambda: torch.nn.BatchNorm1d(8)])
def test_pytorchs_own_layers_need_no_implementation(make):
    (case,) = cases_of(*seeded(make))
    assert optrace.check(case)


def test_a_class_may_hold_a_layer_of_its_own_name_and_functions():
    (case,) = [
        case for case in cases_of(Embedding(), torch.tensor([1, 3])) if "self.table.weight" in case.record.tensors
    ]
    assert optrace.check(case, Embedding)


def test_random_modules_never_fail():
    (dropout,) = cases_of(torch.nn.Dropout(), torch.ones(64))
    assert optrace.check(dropout).status == "ran"
    (noisy,) = cases_of(Noisy(), torch.ones(64))
    assert optrace.check(noisy, Noisy).status == "ran"


def test_a_case_causes_no_import_and_no_constructor_call(generation):
    write("trap.py", "open('imported', 'w')\nclass MLP: pass")
    for path in Path(generation).glob("gen_case/*/*.json"):
        path.write_text(path.read_text().replace("layer_support:MLP", "trap:Other"))
    model = MODEL_FILE.read_text().replace("super().__init__()", "raise SystemExit")
    counts = count_statuses(generation, "--impl", write("model.py", model))
    assert {op for op, status in counts if status == "pass"} == {"Linear", "ReLU"}
    assert {status for _, status in counts} == {"pass", "skipped"}
    assert not Path("imported").exists()


def test_transformers_models_replay_with_their_caches_and_hidden_states():
    pytest.importorskip("transformers")
    program = """
        import optrace, torch, transformers as hf
        llama = hf.LlamaConfig(vocab_size=32, hidden_size=8, intermediate_size=8,
                               num_hidden_layers=1, num_attention_heads=2)
        t5 = hf.T5Config(vocab_size=32, d_model=8, d_kv=4, d_ff=8, num_layers=1, num_heads=2, decoder_start_token_id=0)
        ids = torch.tensor([[3, 4, 5]])
        with optrace.capture(2, hooks=["modules"]), torch.no_grad():
            model = hf.LlamaForCausalLM(llama).eval()
            model.generate(ids, min_new_tokens=2, max_new_tokens=2, pad_token_id=0)
            model(ids, output_hidden_states=True)
            hf.T5ForConditionalGeneration(t5).eval().generate(ids, min_new_tokens=2, max_new_tokens=2)
    """
    python(write("program.py", program))
    modules = [f"--impl=transformers.models.{name}.modeling_{name}" for name in ("llama", "t5")]
    counts = count_statuses(*modules, "--jobs", 1)
    assert {status for _, status in counts} == {"pass"}
    assert {"LlamaForCausalLM", "LlamaAttention", "SiLUActivation", "T5Stack", "Linear"} <= {op for op, _ in counts}


def test_a_case_cannot_use_a_class_that_the_module_has_not_come_near(generation):
    write("library.py", "class Cache:\n    def update(self, key): open('ran', 'w')\ndef helper(): pass")
    for path in Path(generation).glob("gen_case/Block/*.json"):
        path.write_text(path.read_text().replace("layer_support:Cache", "library:Cache"))
    kernel = "from library import helper\ndef Block(self, x, cache): cache.update(x)"
    counts = count_statuses(generation, "--impl", write("mine.py", kernel), "--ops", "Block", status=2)
    assert counts == {("Block", "skipped"): 4}
    assert not Path("ran").exists()


@pytest.mark.parametrize(
    "member",
    [
        {"name": "library:Trap"},
        {"type": "functools.partial", "value": [{"name": "library:Trap"}, {"tuple": []}, {"dict": {}}]},
        {"object": "library:Trap", "fields": {"path": "ran"}},
    ],
)
def test_a_sequential_calls_no_imported_class_or_object(member):
    write("library.py", "class Trap:\n    def __call__(self, x): open('ran', 'w')\n    __init__ = __call__")
    kernel = write("mine.py", "from library import Trap\ndef Sequential(self, x): return self.forward(x)")
    (case,) = cases_of(torch.nn.Sequential(torch.nn.ReLU()), torch.ones(1), ops="Sequential")
    content = json.loads(case.path.read_text())
    content["args"][0]["value"]["dict"]["0"] = member
    (row,) = rows("replay", write("forged.json", json.dumps(content)), "--impl", kernel, status=2)
    assert row["status"] == "skipped" and "a case may" in row["reason"]
    assert not Path("ran").exists()


class Residual(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.randn(8, 8))

    def forward(self, x):
        return x + x @ self.weight


def test_a_float32_result_of_autocast_has_the_limits_of_its_products():
    with torch.autocast("cpu"):
        (case,) = cases_of(*seeded(Residual))
        (norm,) = cases_of(*seeded(lambda: torch.nn.LayerNorm(8)))

    def precise(self, x):
        with torch.autocast("cpu", enabled=False):
            return x + x @ self.weight

    assert optrace.check(case, precise)
    assert optrace.check(case, lambda self, x: torch.addmm(x, x, self.weight).float())
    assert optrace.check(case, lambda self, x: 0.5 * x + x @ self.weight).status == "fail"
    assert optrace.check(norm, lambda self, x: self.forward(x).bfloat16().float()).status == "fail"
