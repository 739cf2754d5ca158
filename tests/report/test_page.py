"""The page, in a real browser."""

import shutil
from pathlib import Path

import numpy as np
import pytest

import optrace
from optrace.metrics.error_map import error_map
from optrace.report import table
from optrace.report.page import write_report
from optrace.store.log.case_usage import CaseUsage
from support import cli, hand_written, record, write

playwright = pytest.importorskip("playwright.sync_api")

HOSTILE = "</script><!--<img src=x onerror=document.title='owned'>{{7*7}}$&\u2028"
KERNELS = """
    import os

    def double(x):
        y = x * 2
        y[:, 8:] = 0
        return y

    def negate(x):
        return -x

    def fatal(x):
        os._exit(9)

    def loud(x, text):
        raise ValueError(text)
"""


@pytest.fixture(scope="module")
def browser():
    if not (chromium := shutil.which("chromium")):
        pytest.skip("there is no chromium on PATH")
    with playwright.sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=chromium)


@pytest.fixture
def visit(browser):
    """Opens a file. Whatever the test then does, the page must raise nothing and ask for nothing else."""
    page, trouble = browser.new_page(), []

    def go(file):
        url = Path(file).absolute().as_uri()
        page.on("request", lambda request: request.url == url or trouble.append(request.url))
        page.on("pageerror", lambda error: trouble.append(error))
        page.on("console", lambda message: trouble.append(message.text))
        page.goto(url)
        return page

    yield go
    page.close()
    assert trouble == []


@pytest.fixture(scope="module")
def replayed(tmp_path_factory):
    folder = tmp_path_factory.mktemp("replayed")
    with optrace.capture(2, dir=folder):
        for shape in ((4, 10), (6, 12), (3, 8)):
            optrace.op("double")(lambda x: x * 2)(np.ones(shape, np.float32))
        for _ in range(5):
            optrace.op("negate")(lambda x: -x)(np.ones(100, np.int16))
        optrace.op("fatal")(lambda x: x)(np.ones(2))
        optrace.op("loud")(lambda x, text: x)(np.ones(2), HOSTILE)
    cli("replay", folder, "--impl", write(folder / "kernels.py", KERNELS), "--html", folder / "page.html", status=1)
    return folder / "page.html"


def column(page, table, title):
    titles = page.locator(f"#{table} th").all_text_contents()
    return page.locator(f"#{table} td:nth-child({titles.index(title) + 1})").all_text_contents()


def test_ops_come_by_calls_and_cases_worst_first(visit, replayed):
    page = visit(replayed)
    assert page.text_content("#totals") == "4 ops · 6 cases · 10 calls"
    ops = zip(*(column(page, "ops", title) for title in ("op", "calls", "shapes", "dtypes")), strict=True)
    assert list(ops)[:2] == [("negate", "5", "1", "int16"), ("double", "3", "3", "float32")]
    assert column(page, "cases", "status") == ["crash", "fail", "fail", "error", "pass", "pass"]


def test_filters(visit, replayed):
    page = visit(replayed)
    page.click("#statuses >> text=2 pass")
    assert column(page, "cases", "op") == ["negate", "double"]
    page.click("#ops td >> text=double")
    assert column(page, "cases", "shapes") == ["[3, 8]"]
    page.click("#statuses >> text=2 pass")
    page.fill("#filter", "FLOAT32 [6,12]")
    assert column(page, "cases", "shapes") == ["[6, 12]"]
    page.fill("#filter", "nothing like it")
    assert (column(page, "cases", "op"), page.text_content("#detail")) == ([], "No case matches.")


def test_shapes_sort_as_numbers_both_ways(visit, replayed):
    page, ascending = visit(replayed), ["[2]", "[2]", "[3, 8]", "[4, 10]", "[6, 12]", "[100]"]
    for expected in (ascending, ascending[::-1]):
        page.click("#cases th >> text=shapes")
        assert column(page, "cases", "shapes") == expected


def reddened(page):
    """Which cells of the heat map are drawn as wrong."""
    read = "c => [c.height, c.width, [...c.getContext('2d').getImageData(0, 0, c.width, c.height).data]]"
    height, width, pixels = page.eval_on_selector("#detail canvas", read)
    red, _, blue, _ = np.reshape(pixels, (height, width, 4)).transpose(2, 0, 1)
    return red > blue


@pytest.mark.parametrize("shape", [(4, 10), (6, 12)])
def test_each_failure_has_its_own_heat_map_and_histogram(visit, replayed, shape):
    page, wrong = visit(replayed), np.broadcast_to(np.arange(shape[1]) >= 8, shape)
    page.click(f"#cases td >> text={list(shape)}")
    assert np.array_equal(reddened(page), wrong)
    bins = page.locator(".histogram div").evaluate_all("bins => bins.map((bin) => parseInt(bin.title))")
    assert bins == [np.sum(~wrong), *[0] * 7, np.sum(wrong)]


def test_elements_left_unwritten_are_mapped(visit):
    fill = optrace.op("fill", args={"out": optrace.Arg(role="out")})(lambda out: out.fill(1))
    case, kernel = record(fill, np.zeros((2, 3))), write("kernel.py", "def fill(out): out[:, :2] = 1")
    cli("replay", case.path, "--impl", kernel, "--html", "page.html", status=1)
    page = visit("page.html")
    assert reddened(page).tolist() == [[False, False, True]] * 2
    assert page.locator(".histogram div").all_text_contents() == ["4written", "2unwritten"]


def test_ops_take_turns_when_there_are_too_many_pictures(visit, monkeypatch):
    monkeypatch.setattr(table, "MAX_HEAT_MAPS", 2)
    unwritten = np.array([[False, False, True]] * 2)
    picture = error_map(unwritten, np.zeros_like(unwritten))
    cases = [record(optrace.op(name)(abs), n) for n, name in enumerate(("often", "often", "once"))]
    verdicts = [optrace.Verdict("fail", cause="unwritten", error_map=picture).for_case(case) for case in cases]
    write_report(Path("page.html"), cases, CaseUsage(), verdicts)
    page = visit("page.html")
    page.click("#cases td >> text=once")
    assert np.array_equal(reddened(page), unwritten)
    page.click("#cases tbody tr:nth-child(2)")
    assert "leaves out 1 heat map" in page.text_content("#detail")


def test_arrow_keys_walk_the_cases(visit, replayed):
    page = visit(replayed)
    page.click("#cases td >> text=crash")
    for _ in range(3):
        page.keyboard.press("ArrowDown")
    assert page.text_content("#detail .badge") == "error"


def test_text_from_a_kernel_stays_text(visit, replayed):
    page = visit(replayed)
    page.click("#cases td >> text=loud")
    assert HOSTILE.strip() in page.text_content("#detail p")
    assert (page.title(), page.locator("img").count()) == ("optrace replay", 0)


def test_text_from_a_case_stays_text(visit):
    tensors = {HOSTILE: {"device": HOSTILE}}
    hand_written("cases/<img src=x>.json", op=HOSTILE, args=[{"tensor": HOSTILE}], tensors=tensors)
    hand_written("cases/\udcff.json", op="__proto__")
    cli("report", "cases", "-o", "out/page.html")
    page = visit("out/page.html")
    assert sorted(column(page, "ops", "op")) == [HOSTILE, "__proto__"]
    assert "cases/<img src=x>.json" in page.text_content("#detail")
    assert (page.title(), page.locator("img").count()) == ("optrace report", 0)


def test_many_cases_are_drawn_a_screenful_at_a_time(visit):
    with optrace.capture(1, dir="."):
        for size in range(150):
            optrace.op("f")(np.abs)(np.ones(size))
    write("gen_case/f/torn.json", "{")
    assert "torn.json" in cli("report", status=2).stderr
    page = visit("report.html")
    assert page.locator("#cases tbody tr").count() == 100
    page.click("text=Show more (50 left)")
    assert page.locator("#cases tbody tr").count() == 150
