"""The page of `optrace diff --html`, in a real browser."""

from pathlib import Path

import pytest

import optrace
from browser_support import column
from optrace.model.errors import UsageError
from pairing_support import START, diff, record_taps


def record_training_step(folder, is_faulty):
    torch = pytest.importorskip("torch")
    torch.manual_seed(0)
    layers = [torch.nn.TransformerEncoderLayer(32, 4, 64, dropout=0, batch_first=True) for _ in range(3)]
    model = torch.nn.Sequential(*layers)
    if is_faulty:
        layers[1].norm1.eps = 1e-3
    optimiser = torch.optim.SGD(model.parameters(), lr=0.1)
    with optrace.capture(2, dir=folder, hooks=["modules"]):
        for _ in range(2):
            (model(torch.from_numpy(START)) - torch.from_numpy(START)).square().mean().backward()
            optimiser.step()


@pytest.mark.parametrize("scheme", ["light", "dark"])
def test_the_curve_of_a_training_step(visit, scheme):
    record_training_step("a", is_faulty=False)
    record_training_step("b", is_faulty=True)
    diff("--html", "curve.html", status=1)
    page = visit("curve.html")
    page.emulate_media(color_scheme=scheme)
    page.set_viewport_size({"width": 390, "height": 800})
    modules = column(page, "pairs", "module")
    assert any("(backward)" in module for module in modules)
    assert page.locator("#curve .step").count() == 1
    assert page.locator("#curve .mark").count() == len(modules)
    assert page.locator(".highlight").first.inner_text() == "The runs part at 1.norm1"
    assert page.evaluate("document.documentElement.scrollWidth") == 390
    cause = page.locator("#curve .ring.cause circle")
    assert cause.bounding_box()["y"] < page.locator("#curve .same circle").first.bounding_box()["y"]
    cause.click()
    assert page.locator("tr:target td").first.inner_text() == "1.norm1"


def test_names_are_only_text_and_the_users_files_are_kept(visit):
    name = "<img src=x>{{7*7}}"
    record_taps("a", **{name: START})
    record_taps("b", other=START)
    diff("--html", "curve.html", status=0)
    diff("--html", "curve.html", status=0)
    assert column(visit("curve.html"), "pairs", "module") == [name]
    Path("mine.html").write_text("mine")
    with pytest.raises(UsageError):
        diff("--html", "mine.html", status=2)
