"""The page's filters and totals, in a real browser, on training steps of a transformer with 12 layers."""

import re

import numpy as np
import pytest

import optrace
from browser_support import column, columns
from optrace.model.dtypes import numpy_dtype
from support import cli, write

SOFTMAX = "aten._softmax.default"
WIDTH = 8
LENGTHS = (5, 5, 7)  # of the sequence in each step


def train(torch):
    class Layer(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.attn = torch.nn.Softmax(-1)
            self.mlp = torch.nn.Linear(WIDTH, WIDTH)

        def forward(self, x):
            return self.mlp(self.attn(x @ x.T) @ x)

    model = torch.nn.Sequential()
    model.layers = torch.nn.Sequential(*(Layer() for _ in range(12)))
    optimiser = torch.optim.SGD(model.parameters(), lr=0.1)
    batches = [torch.rand(length, WIDTH, requires_grad=True) for length in LENGTHS]
    with optrace.capture(1, hooks=["torch"]):
        for batch in batches:
            model(batch).sum().backward()
            optimiser.step()
            optrace.step()


@pytest.fixture(scope="module")
def training(tmp_path_factory):
    """A page in mode 1, in which all the layers share their cases."""
    torch = pytest.importorskip("torch")
    folder = tmp_path_factory.mktemp("training")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        train(torch)
        cli("report")
    return folder / "report.html"


def softmax_calls(page):
    """Return the calls of the forward and of the backward softmax that pass the filters."""
    calls_by_op = dict(columns(page, "ops", "op", "calls"))
    return tuple(int(calls_by_op.get(op, 0)) for op in (SOFTMAX, "aten._softmax_backward_data.default"))


@pytest.mark.parametrize(
    ("filters", "calls"),
    [
        ({"module": "layers.3"}, (3, 3)),
        ({"module": "layers.1"}, (3, 3)),
        ({"search": "layers.1"}, (3, 3)),
        ({"module": "layers.1*"}, (9, 9)),
        ({"module": "layers.*.attn;-layers.3"}, (33, 33)),
        ({"module": "layers.3.mlp"}, (0, 0)),
        ({"module": "layer"}, (0, 0)),
        ({"step": "1"}, (12, 12)),
        ({"step": "0-1, 1-"}, (36, 36)),
        ({"step": "one"}, (0, 0)),
        ({"module": "layers.11", "step": "1-2", "shape": "7x7"}, (1, 1)),
        ({"step": "0", "shape": "[7, 7]"}, (0, 0)),
        ({"shape": "[7]"}, (0, 0)),
    ],
    ids=str,
)
def test_filters_are_exact_and_combine(visit, training, filters, calls):
    page = visit(training)
    for name, text in filters.items():
        page.fill(f"[name={name}]", text)
    assert softmax_calls(page) == calls


def test_chips_count_what_is_filtered_and_filters_can_be_cleared(visit, training):
    page = visit(training)
    totals = page.text_content("#totals")
    all_cases = re.search(r"(\d+) cases", totals)[1]
    page.click(f"#ops td >> text={SOFTMAX}")
    page.fill("[name=step]", "2")
    page.fill("#filter", "float32")  # Typing keeps the chosen op.
    assert page.locator("#statuses button").all_text_contents() == ["1 ok"]
    assert page.text_content("#totals") == f"1 op · 1 of {all_cases} cases · 12 calls"
    assert "layers.11.attn" in page.text_content("#detail")
    page.click("text=Clear filters")
    assert (page.text_content("#totals"), page.input_value("[name=step]")) == (totals, "")
    assert "#" not in page.url


@pytest.fixture(scope="module")
def with_values(tmp_path_factory):
    """The folder of a page in mode 2, in which each call has a case of its own."""
    folder = tmp_path_factory.mktemp("with_values")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        with optrace.capture(2):
            for value, size in enumerate((4, 4, 4, 40)):
                optrace.op("copy")(np.copy)(np.full(size, value, np.float32))
            optrace.op("copy_twice")(np.copy)(np.ones(4, np.float16))
            optrace.op("copy_twice")(np.copy)(np.ones(4, numpy_dtype("bfloat16")))
        kernel = "import optrace\ndef copy(x): raise optrace.Unsupported('it takes only float16')"
        cli("replay", "--impl", write("kernel.py", kernel), "--html", "page.html", status=2)
    return folder


def test_calls_add_up_by_shape(visit, with_values):
    page = visit(with_values / "page.html", "#op=copy")
    assert columns(page, "shapes", "shapes", "calls", "cases") == [("[4]", "3", "3"), ("[40]", "1", "1")]
    page.click("#shapes td >> text=[4]")
    assert column(page, "cases", "shapes") == ["[4]"] * 3


def test_a_typed_dtype_or_op_matches_only_itself(visit, with_values):
    page = visit(with_values / "page.html")
    page.fill("#filter", "float16")
    assert column(page, "cases", "dtypes") == ["float16"]
    page.fill("#filter", "copy")
    assert column(page, "cases", "op") == ["copy"] * 4
    page.fill("#filter", "takes only")
    assert column(page, "cases", "op") == ["copy"] * 4


def test_a_pasted_path_finds_its_case(visit, with_values):
    page = visit(with_values / "page.html")
    file = next(with_values.glob("gen_case/copy/*.json"))
    relative = file.relative_to(with_values)
    for pasted in (relative, f"./{relative}", file, f"'{file}'", file.name):
        page.fill("#filter", str(pasted))
        assert (page.text_content("#cases h2"), page.text_content("#detail h3")) == ("1 case", f"skipped {file.stem}")
    page.fill("#filter", f"{file.parent}/")
    assert column(page, "cases", "op") == ["copy"] * 4
