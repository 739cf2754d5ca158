"""The benchmark on real values, run on a tiny model that needs no download."""

import pytest

import optrace
from support import ROOT

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")
for library in ("jax", "onnx", "onnxruntime", "scipy"):
    pytest.importorskip(library)


def test_the_benchmark_scores_a_tiny_model(tmp_path, monkeypatch, capsys):
    monkeypatch.syspath_prepend(ROOT)
    from benchmarks.real_values import judging, measuring, recording, report

    torch.manual_seed(0)
    config = transformers.GPT2Config(n_layer=1, n_head=2, n_embd=32, n_positions=16, vocab_size=50)
    token_ids = torch.randint(50, (2, 9))
    batch = {"input_ids": token_ids, "labels": token_ids}
    recording.record_sample(transformers.GPT2LMHeadModel(config), batch, torch.bfloat16, tmp_path / "cases")
    cases = optrace.load(tmp_path / "cases", ops="aten.addmm;attention_backward")

    score = judging.Scorer(measuring.TrialCache(tmp_path / "trials")).score(cases)

    assert score.correct_trial_count >= 7 * len(cases)
    assert ("aten.addmm.default", "results are truncated") in score.faults
    assert ("attention_backward", "causal mask shows the next key") in score.faults
    escapes = {(escape.judge, escape.kernel) for escape in score.escapes}
    assert (judging.ASSERT_CLOSE, "results are truncated") in escapes
    assert (judging.NO_REF, "causal mask shows the next key") not in escapes
    assert judging.Scorer(measuring.TrialCache(tmp_path / "trials")).score(cases) == score

    report.print_table("tiny", {"gpt2 bfloat16": score}, judging.JUDGES, has_model_rows=True)
    assert f"| total | {score.correct_trial_count} |" in capsys.readouterr().out
