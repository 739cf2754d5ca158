"""Opening the pages that optrace writes in a real browser."""

import shutil
from pathlib import Path

import pytest


@pytest.fixture(scope="module")
def browser():
    playwright = pytest.importorskip("playwright.sync_api")
    if not (chromium := shutil.which("chromium")):
        pytest.skip("there is no chromium on PATH")
    with playwright.sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=chromium)


@pytest.fixture
def visit(browser):
    """A function that opens a file. Whatever the test then does, the page must raise nothing and load nothing else."""
    page = browser.new_page(permissions=["clipboard-read"])
    trouble = []

    def open_file(file, fragment=""):
        url = Path(file).absolute().as_uri()
        page.on("request", lambda request: request.url.startswith(url) or trouble.append(request.url))
        page.on("pageerror", lambda error: trouble.append(error))
        page.on("console", lambda message: trouble.append(message.text))
        page.goto(url + fragment)
        return page

    yield open_file
    page.close()
    assert trouble == []


def column(page, table, title):
    """Return the texts in one column of the table that has this id."""
    titles = page.locator(f"#{table} th").all_text_contents()
    return page.locator(f"#{table} td:nth-child({titles.index(title) + 1})").all_text_contents()


def columns(page, table, *titles):
    """Return a tuple for each row of the table, with its texts in these columns."""
    return list(zip(*(column(page, table, title) for title in titles), strict=True))
