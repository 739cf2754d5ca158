"""The manual's examples run, a page at a time, in an empty folder. `examples/` is linked in if the page uses it.

A `python` block whose first line is `# name.py` is saved as that file, and any other is run. So is each line of a
`console` block that starts with `$ `, which must succeed unless it ends with `# exits N`. Other blocks are prose.

The lines below a command are its output. Each must be a whole line that the command printed, to stdout or stderr, and
they must be in order. A page may leave lines out. In a line, `...` stands for any text. The width of a space does not
matter, nor does what changes between runs: a case's digest, an address, a run's name, and decimals past the third.
"""

import os
import re
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import pytest

import optrace
from support import ROOT, python, write

PAGES = [ROOT / "README.md", ROOT / "examples/README.md", *sorted(ROOT.glob("docs/*.md"))]
FRAMEWORKS = ("torch", "jax", "scipy", "triton", "transformers")
BLOCK = re.compile(r"^```(\w*)\n(.*?)^```$", re.MULTILINE | re.DOTALL)
COMMAND_AND_OUTPUT = re.compile(r"^\$ (.*)\n((?:(?!\$ ).*\n)*)", re.MULTILINE)
CHANGING_TEXT = re.compile(r"_[0-9a-f]{16}\b|\b0x[0-9a-f]+|\d{8}T\d{6}-[0-9a-f-]+|(?<=\.\d{3})\d+")


class Step(NamedTuple):
    """A block of Python, or a shell command with the output that the page shows for it."""

    language: str
    code: str
    shown_output: str = ""


def name_of(page):
    return str(page.relative_to(ROOT))


def steps_of(page):
    for language, text in BLOCK.findall(page.read_text()):
        if language == "python":
            yield Step(language, text)
        elif language == "console":
            for command, output in COMMAND_AND_OUTPUT.findall(text.replace("\\\n", "")):
                yield Step("sh", command, output)


def frameworks_of(code):
    """Those that the code names, or that the example folders which it uses import."""
    for folder in set(re.findall(r"examples/(\w+)", code)):
        code += "".join(path.read_text() for path in (ROOT / "examples" / folder).glob("*.py"))
    return [name for name in FRAMEWORKS if re.search(rf"(import|from|--hook|--patch) '?{name}\b", code)]


def normalise(line):
    return " ".join(CHANGING_TEXT.sub("", line).split())


def first_line_not_printed(shown_output, output):
    """Return the first line that the page shows and the command did not print, or None."""
    printed_lines = map(normalise, output.splitlines())  # Each search goes on from the last match.
    for shown_line in shown_output.splitlines():
        if shown_line.strip() in ("", "..."):
            continue
        pattern = ".*".join(re.escape(part.strip()) for part in normalise(shown_line).split("..."))
        if not any(re.fullmatch(pattern, line) for line in printed_lines):
            return shown_line
    return None


def run_command(command, shown_output):
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    environ = os.environ | {"PATH": path, "PYTHONUNBUFFERED": "1"}  # Unbuffered streams mix as on a terminal.
    done = subprocess.run(
        ["sh", "-c", command], env=environ, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, timeout=900
    )
    transcript = f"$ {command}\n{done.stdout}"
    expected = re.search(r"# exits (\d+)$", command)
    assert done.returncode == (int(expected[1]) if expected else 0), transcript
    missing_line = first_line_not_printed(shown_output, done.stdout)
    assert missing_line is None, f"The page shows a line that was not printed:\n{missing_line}\n\n{transcript}"


@pytest.mark.parametrize(
    ("shown_output", "missing_line"),
    [
        ("FAIL f_0123456789abcdef.json\n...\n2 cases: 1 fail", None),
        ("got 0.12399, at ...", None),
        ("got 0.125, at ...", "got 0.125, at ..."),
        ("2 cases", "2 cases"),
        ("2 cases: 1 fail\nFAIL ...", "FAIL ..."),
    ],
)
def test_shown_output_must_have_been_printed(shown_output, missing_line):
    output = "FAIL f_fedcba9876543210.json\n  got 0.12345, at [3]\n\n2 cases:  1 fail\n"
    assert first_line_not_printed(shown_output, output) == missing_line


@pytest.mark.parametrize("page", [page for page in PAGES if any(steps_of(page))], ids=name_of)
def test_the_examples_run(page):
    steps = list(steps_of(page))
    for framework in frameworks_of("\n".join(step.code for step in steps)):
        pytest.importorskip(framework)
    if any("examples/" in step.code for step in steps):
        Path("examples").symlink_to(ROOT / "examples")
    for language, code, shown_output in steps:
        if language == "sh":
            run_command(code, shown_output)
        elif name := re.match(r"# ([\w/]+\.py)\n", code):
            write(name[1], code)
        else:
            python(write("snippet.py", code))


def anchors_of(page):
    headings = re.findall(r"^#+ (.*)", BLOCK.sub("", page.read_text()), re.MULTILINE)
    return [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_the_links_lead_somewhere(page):
    prose = re.sub(r"`[^`\n]*`", "", BLOCK.sub("", page.read_text()))
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors_of(target), f"{path}#{anchor}"


def test_the_page_of_the_python_api_has_every_public_name():
    page = (ROOT / "docs/python-api.md").read_text()
    assert [name for name in optrace.__all__ if f"`{name}`" not in page] == []


def test_the_index_lists_every_page():
    index = (ROOT / "docs/README.md").read_text()
    pages = [page.name for page in ROOT.glob("docs/*.md") if page.name != "README.md"]
    assert [name for name in pages if f"]({name})" not in index] == []
