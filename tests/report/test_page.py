"""The page, in a real browser."""

import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import optrace
from browser_support import column, columns
from optrace import adapter_api
from optrace.metrics.error_map import error_map
from optrace.report import heat_maps
from optrace.report.call_places import CallPlaces
from optrace.report.page import write_page
from optrace.report.rows import PageRow
from support import cli, hand_written, python, record, rows, write

HOSTILE = "</script><!--<img src=x onerror=document.title='owned'>{{7*7}}$&\u2028"
KERNELS = """
    import ctypes
    import sys

    def double(x):
        print("doubling")
        y = x * 2
        y[:, 8:] = 0
        return y

    def negate(x):
        return -x

    def launch():
        ctypes.CDLL(None).printf(b"grid of 7")
        ctypes.string_at(8)

    def fatal(x, text):
        print(text, file=sys.stderr)
        launch()

    def loud(x, text):
        raise ValueError(text)
"""


@pytest.fixture(scope="module")
def replayed(tmp_path_factory):
    folder = tmp_path_factory.mktemp("replayed")
    with optrace.capture(2, dir=folder):
        for shape in ((4, 10), (6, 12), (3, 8)):
            optrace.op("double")(lambda x: x * 2)(np.ones(shape, np.float32))
        for _ in range(5):
            optrace.op("negate")(lambda x: -x)(np.ones(100, np.int16))
        optrace.op("fatal")(lambda x, text: x)(np.ones(2), HOSTILE)
        optrace.op("loud")(lambda x, text: x)(np.ones(2), HOSTILE)
    kernels = write(folder / "my <b>kernel's.py", KERNELS)
    done = python("-m", "optrace", "replay", folder, "--impl", kernels, "--html", folder / "page.html", check=False)
    assert done.returncode == 1
    assert "doubling" in done.stdout and "grid of 7" in done.stdout and "Segmentation fault" in done.stderr
    return folder / "page.html"


def test_failures_come_first_and_then_the_most_called(visit, replayed):
    page = visit(replayed)
    assert page.text_content("#totals") == "4 ops · 6 cases · 10 calls"
    assert columns(page, "ops", "status", "op", "calls", "shapes", "dtypes") == [
        ("1 crash", "fatal", "1", "1", "float64"),
        ("2 fail", "double", "3", "3", "float32"),
        ("1 error", "loud", "1", "1", "float64"),
        ("1 pass", "negate", "5", "1", "int16"),
    ]
    assert column(page, "cases", "status") == ["crash", "fail", "fail", "error", "pass", "pass"]
    assert page.is_hidden("#warnings")


def test_filters(visit, replayed):
    page = visit(replayed)
    page.click("#statuses >> text=2 pass")
    assert column(page, "cases", "op") == ["negate", "double"]
    page.click("#ops td >> text=double")
    assert column(page, "cases", "shapes") == ["[3, 8]"]
    page.click("#statuses >> text=1 pass")
    page.fill("#filter", "FLOAT32 [6,12]")
    assert column(page, "cases", "shapes") == ["[6, 12]"]
    page.fill("#filter", "nothing like it")
    assert (column(page, "cases", "op"), page.text_content("#detail")) == ([], "No case matches.")


def test_a_crash_shows_the_kernels_stack_and_what_it_printed_during_that_case(visit, replayed):
    page = visit(replayed)
    functions = re.findall(r"line \d+ in (\S+)", page.text_content("#stack"))
    assert functions == ["string_at", "launch", "fatal"]
    assert page.text_content("#output") == f"grid of 7\n{HOSTILE.strip()}"
    assert page.locator("img").count() == 0


def test_a_hang_shows_where_the_kernel_stood(visit):
    case = record(optrace.op("stuck")(abs), 1)
    kernel = write("kernel.py", "import time\ndef stuck(x):\n    print('waiting', end='')\n    time.sleep(60)")
    arguments = ("--impl", kernel, "--timeout", 0.2, "--html", "page.html")
    cli("replay", case.path, *arguments, status=1, PYTHONUNBUFFERED="")
    page = visit("page.html")
    assert 'kernel.py", line 4 in stuck' in page.text_content("#stack")
    assert page.text_content("#output") == "waiting"


def test_the_page_names_the_implementation_and_copies_a_command_that_replays_the_case(visit, replayed):
    page = visit(replayed)
    assert shlex.split(page.text_content("#options")) == ["--impl", str(replayed.parent / "my <b>kernel's.py")]
    page.click("#cases td >> text=[4, 10]")
    page.click("text=Copy command")
    command = page.evaluate("navigator.clipboard.readText()")
    done = subprocess.run(f"{sys.executable} -m {command}", shell=True, capture_output=True, text=True)
    assert "8 of 40 elements wrong" in done.stdout and "1 case: 0 pass, 1 fail" in done.stdout


def test_the_address_holds_the_filters_the_order_and_the_case(visit, replayed):
    page = visit(replayed)
    page.select_option("[name=dtype]", "float32")
    for _ in range(2):
        page.click("#cases th >> text=shapes")
    page.click("#cases td >> text=[4, 10]")
    detail = page.text_content("#detail")
    link = page.url
    page.goto("about:blank")
    page.goto(link)
    assert column(page, "cases", "shapes") == ["[6, 12]", "[4, 10]", "[3, 8]"]
    assert (page.input_value("[name=dtype]"), page.text_content("#detail")) == ("float32", detail)
    page.goto(link.partition("#")[0] + "#op=negate&sort-cases=__proto__&case=gone")
    page.wait_for_selector("#cases h2:text-is('1 case')")
    assert page.text_content("#detail h3").startswith("pass negate_")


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
    monkeypatch.setattr(heat_maps, "MAX_HEAT_MAPS", 2)
    unwritten = np.array([[False, False, True]] * 2)
    picture = error_map(unwritten, np.zeros_like(unwritten))
    cases = [record(optrace.op(name)(abs), n) for n, name in enumerate(("often", "often", "once"))]
    verdicts = [optrace.Verdict("fail", cause="unwritten", error_map=picture).for_case(case) for case in cases]
    write_page(Path("page.html"), "replay", map(PageRow, cases, verdicts), CallPlaces())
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
    page.select_option("[name=op]", HOSTILE)
    assert "cases/<img src=x>.json" in page.text_content("#detail")
    assert (page.title(), page.locator("img").count()) == ("optrace report", 0)


@pytest.fixture(scope="module")
def many_cases(tmp_path_factory):
    folder = tmp_path_factory.mktemp("many")
    with optrace.capture(1, dir=folder):
        for size in range(150):
            optrace.op("f")(np.abs)(np.ones(size))
    write(folder / "gen_case/f/torn.json", "{")
    assert "torn.json" in cli("report", folder, "-o", folder / "page.html", status=2).stderr
    return folder / "page.html"


def test_many_cases_are_drawn_a_screenful_at_a_time(visit, many_cases):
    page = visit(many_cases)
    assert "torn.json" in page.text_content("#warnings")
    assert page.locator("#cases tbody tr").count() == 100
    page.click("#cases >> text=Show more (51 left)")
    assert page.locator("#cases tbody tr").count() == 151


def test_sorting_by_keyboard_keeps_the_focus_and_the_arrows_go_past_the_drawn_rows(visit, many_cases):
    page = visit(many_cases, "#status=ok")
    page.focus("#cases th >> text=shapes")
    for first_shape in ("[0]", "[149]"):
        page.keyboard.press("Enter")
        assert column(page, "cases", "shapes")[0] == first_shape
    page.focus("#cases th >> text=reason")
    for key in ("Tab", "End", "ArrowDown", "PageDown"):
        page.keyboard.press(key)
    assert "float64[39]" in page.text_content("#detail")
    page.reload()
    assert "[39]" in page.text_content("#cases .chosen")


def test_an_op_is_chosen_by_keyboard(visit, replayed):
    page = visit(replayed)
    page.focus("#ops th >> text=dtypes")
    for key in ("Tab", "ArrowDown", "Enter"):
        page.keyboard.press(key)
    assert column(page, "cases", "op") == ["double"] * 3
    for key in ("ArrowDown", "Space"):
        page.keyboard.press(key)
    assert column(page, "cases", "op") == ["loud"]


@pytest.mark.parametrize("width", [390, 800, 1280])
def test_nothing_covers_the_row_that_the_arrows_reach(visit, many_cases, width):
    page = visit(many_cases)
    page.set_viewport_size({"width": width, "height": 700})
    is_uncovered = """() => {
        const row = document.activeElement;
        const { left, top, bottom } = row.getBoundingClientRect();
        return [top + 2, bottom - 2].every((y) => row.contains(document.elementFromPoint(left + 20, y)));
    }"""
    page.click("#cases tbody tr")
    for key in ("PageDown", "PageDown", "PageDown", "ArrowDown", "PageUp", "PageUp", "ArrowUp"):
        page.keyboard.press(key)
        assert page.evaluate(is_uncovered)
    assert page.evaluate("document.documentElement.scrollWidth") == width


def test_a_replay_says_what_it_did_not_read_or_compare_and_shows_its_notes(visit):
    with optrace.capture(2):
        optrace.op("transpose")(lambda x: x.T.copy())(np.arange(6.0).reshape(2, 3))
        optrace.op("other")(np.abs)(np.ones(2))
        optrace.op("large")(np.abs)(np.arange(5000.0))
        adapter_api.report_missed_calls("the ops in a loop")
    write("gen_case/transpose/torn.json", "{")
    shutil.rmtree("gen_case/large/data")
    kernel = write("kernel.py", "def transpose(x): return x.T + 0\ndef large(x): return x")
    cli("replay", "--impl", kernel, "--html", "page.html", status=2)
    page = visit("page.html")
    assert column(page, "cases", "status") == ["unreadable", "unreadable", "pass", "skipped"]
    unread, not_compared, gap = page.locator("#warnings p").all_text_contents()
    assert unread.startswith("2 files could not be read") and "torn.json" in unread and "large" in unread
    assert not_compared == "1 case not compared: other is not implemented"
    assert "the ops in a loop" in gap
    assert "other strides" in page.text_content("#notes")
    page.click("#statuses >> text=1 with notes")
    assert column(page, "cases", "op") == ["transpose"]
    assert "other strides" in page.text_content("#detail li")


def test_the_page_of_bench_has_the_times_and_speed_ups_of_its_json(visit):
    with optrace.capture(2):
        for _ in range(3):
            optrace.op("double")(lambda x: x * 2)(np.arange(8.0))
        optrace.op("negate")(np.negative)(np.arange(8.0))
    kernel = write("kernel.py", "def double(x): return x + x\ndef negate(x): return x * 1")
    reference = write("reference.py", "def double(x): return x * 2\ndef negate(x): return -x")
    results = rows("bench", "--impl", kernel, "--ref", reference, "--seconds", 0, "--html", "page.html", status=1)
    (double,) = [result for result in results if result["op"] == "double"]
    page = visit("page.html")
    speed_up = f"{double['speedup']:.2f}x"
    assert columns(page, "ops", "op", "calls", "speed-up") == [("negate", "1", ""), ("double", "3", speed_up)]
    assert page.locator("#detail canvas").count() == 1
    number, unit = column(page, "cases", "total")[1].split()
    assert float(number) == pytest.approx(double["total"] * {"µs": 1e6, "ms": 1e3}[unit], abs=0.06)


def test_the_page_of_stress_has_each_family_with_its_tries_faults_and_limits(visit):
    with optrace.capture(2):
        optrace.op("double")(lambda x: x * 2)(np.arange(1.0, 9.0))
    kernel = """
        def double(x):
            if not x.flags.c_contiguous:
                raise ValueError("no <b>strides")
            y = x * 2
            y[16:] = 0
            return y
    """
    modules = ("--impl", write("kernel.py", kernel), "--ref", write("reference.py", "def double(x): return x * 2"))
    results = rows("stress", *modules, "--only", "sizes,layout,grad", "--html", "page.html", status=1)
    page = visit("page.html")
    expected = [(result["status"], result["family"], f"{result['tries']:,}") for result in results]
    assert columns(page, "cases", "status", "family", "tries") == expected
    assert "17" in page.text_content("#detail p") and reddened(page).any()
    assert page.text_content("#command code").startswith(f"optrace replay {results[0]['path']} --impl kernel.py")
    page.click("#cases td >> text=layout")
    assert "no <b>strides" in page.text_content("#detail li")
    assert "needed no gradients" in page.text_content("#warnings")
