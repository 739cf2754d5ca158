"""The manual's examples run, a page at a time, in an empty folder that has `examples/` linked in.

A `python` block whose first line is `# name.py` is saved as that file, and any other is run. So is each line of a
`console` block that starts with `$ `, which must succeed unless it ends with `# exits N`. Other blocks are prose.
"""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from support import ROOT, python, write

PAGES = [ROOT / "README.md", ROOT / "examples/README.md", *sorted(ROOT.glob("docs/*.md"))]
FRAMEWORKS = ("torch", "jax", "scipy", "triton", "transformers")
BLOCK = re.compile(r"^```(\w*)\n(.*?)^```$", re.MULTILINE | re.DOTALL)


def name_of(page):
    return str(page.relative_to(ROOT))


def steps_of(page):
    for language, text in BLOCK.findall(page.read_text()):
        if language == "python":
            yield language, text
        elif language == "console":
            yield from (("sh", line) for line in re.findall(r"^\$ (.*)", text.replace("\\\n", ""), re.MULTILINE))


def frameworks_of(code):
    """Those that the code names, or that the example folders which it uses import."""
    for folder in set(re.findall(r"examples/(\w+)", code)):
        code += "".join(path.read_text() for path in (ROOT / "examples" / folder).glob("*.py"))
    return [name for name in FRAMEWORKS if re.search(rf"(import|from|--hook|--patch) '?{name}\b", code)]


def run_command(line):
    environ = os.environ | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    done = subprocess.run(["sh", "-c", line], env=environ, capture_output=True, text=True, timeout=900)
    expected = re.search(r"# exits (\d+)$", line)
    assert done.returncode == (int(expected[1]) if expected else 0), f"$ {line}\n{done.stdout}{done.stderr}"


@pytest.mark.parametrize("page", [page for page in PAGES if any(steps_of(page))], ids=name_of)
def test_the_examples_run(page):
    steps = list(steps_of(page))
    for framework in frameworks_of("\n".join(text for _, text in steps)):
        pytest.importorskip(framework)
    Path("examples").symlink_to(ROOT / "examples")
    for language, text in steps:
        if language == "sh":
            run_command(text)
        elif name := re.match(r"# ([\w/]+\.py)\n", text):
            write(name[1], text)
        else:
            python(write("snippet.py", text))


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
