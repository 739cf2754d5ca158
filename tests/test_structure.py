"""The rules of docs/architecture.md that neither import-linter nor mypy checks."""

import ast
from collections import Counter

from support import ROOT

SOURCES = [path for folder in ("optrace", "adapters") for path in (ROOT / folder).rglob("*.py")]


def test_no_package_but_cli_has_more_than_15_modules():
    modules = Counter(path.parent for path in SOURCES)
    assert [folder for folder, count in modules.items() if count > 15 and folder.name != "cli"] == []


def test_a_class_name_has_one_meaning():
    nodes = (node for path in SOURCES for node in ast.walk(ast.parse(path.read_bytes())))
    names = Counter(node.name.lstrip("_") for node in nodes if isinstance(node, ast.ClassDef))
    assert [name for name, count in names.items() if count > 1] == []


def test_each_folder_of_tests_mirrors_a_package():
    folders = {path.parent.relative_to(ROOT / "tests") for path in (ROOT / "tests").rglob("test_*.py")}
    assert [
        folder for folder in folders if not ((ROOT / "optrace" / folder).is_dir() or (ROOT / folder).is_dir())
    ] == []
