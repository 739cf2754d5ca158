"""Packing the source that a repro script runs into a zip archive, from which Python can import it.

A *repro script* shows a kernel's failure where optrace is not installed. The archive has the script's entry point, the
*adapters* that connect optrace to each framework, and every module of optrace that those import. Small stand-ins take
the place of the libraries that optrace depends on. Everything is moved into one package, so that the archive neither
needs nor hides any installed module.
"""

import ast
import io
import re
import zipfile
from collections.abc import Iterable, Iterator
from importlib.metadata import entry_points
from importlib.util import find_spec, resolve_name
from pathlib import Path

from optrace.diagnose.repro.narrow_floats import BYTE_TABLES_FILE, make_byte_tables

PACKAGE = "repro_lib"
ENTRY_POINT = "optrace.diagnose.repro.standalone"
_OPTRACE_PACKAGES = ("optrace", "optrace_adapters")
_ADAPTER_GROUP = "optrace.adapters"

# The modules that the archive has a stand-in for, each with the stand-in's file in this folder.
_STAND_INS = {
    name: Path(__file__).with_name(f"standin_{name}.py") for name in ("optrace", "msgspec", "xxhash", "ml_dtypes")
}
_LIBRARIES = [name for name in _STAND_INS if name != "optrace"]


def make_archive() -> bytes:
    """Return the bytes of the archive."""
    # An entry point whose name ends in ".hook" records a framework's calls, which a script never does. An adapter from
    # another package is not copied: the script imports the installed one.
    entry_points_to_keep = [point for point in entry_points(group=_ADAPTER_GROUP) if not point.name.endswith(".hook")]
    optrace_adapters = [point.module for point in entry_points_to_keep if _is_part_of_optrace(point.module)]
    entry_point_lines = [
        f"{point.name} = {PACKAGE}.{point.value}"
        if _is_part_of_optrace(point.module)
        else f"{point.name} = {point.value}"
        for point in entry_points_to_keep
    ]
    texts = {
        f"{PACKAGE}/__init__.py": "",
        # These tables give the value of each byte in each 8-bit float dtype, in place of ml_dtypes.
        f"{PACKAGE}/optrace/diagnose/repro/{BYTE_TABLES_FILE}": make_byte_tables(),
        f"{PACKAGE}-1.dist-info/METADATA": f"Name: {PACKAGE}\nVersion: 1\n",
        f"{PACKAGE}-1.dist-info/entry_points.txt": "\n".join([f"[{PACKAGE}.adapters]", *entry_point_lines, ""]),
    }
    sources = _import_closure([ENTRY_POINT, *optrace_adapters])
    sources |= {library: _STAND_INS[library] for library in _LIBRARIES}
    for module, path in sources.items():
        texts[f"{PACKAGE}/{_path_in_archive(module, path)}"] = _redirect_imports(path.read_text("utf-8"))

    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for name, text in sorted(texts.items()):
            archive.writestr(zipfile.ZipInfo(name), text, zipfile.ZIP_DEFLATED)
    return buffer.getvalue()


def _is_part_of_optrace(module: str) -> bool:
    return module.partition(".")[0] in _OPTRACE_PACKAGES


def _import_closure(roots: Iterable[str]) -> dict[str, Path]:
    """Return the file of each root, and of each module of optrace that the roots import, however indirectly."""
    sources: dict[str, Path] = {}
    pending = list(roots)
    while pending:
        module = pending.pop()
        if module in sources or not _is_part_of_optrace(module):
            continue
        path = _source_file(module)
        if path is not None:
            sources[module] = path
            pending += [module.rpartition(".")[0], *_imported_names(module, path)]
    return sources


def _source_file(module: str) -> Path | None:
    """Return the file of a module without importing it, or None if the name is not that of a module."""
    if module in _STAND_INS:
        return _STAND_INS[module]
    package, *parts = module.split(".")
    spec = find_spec(package)
    assert spec and spec.origin
    if not parts:
        return Path(spec.origin)
    path = Path(spec.origin).parent.joinpath(*parts)
    return next((file for file in (path / "__init__.py", path.with_suffix(".py")) if file.is_file()), None)


def _is_package(module: str, path: Path) -> bool:
    return path.name == "__init__.py" or module == "optrace"


def _imported_names(module: str, path: Path) -> Iterator[str]:
    """Yield the dotted name of everything that the file imports, at its top or inside a function."""
    package = module if _is_package(module, path) else module.rpartition(".")[0]
    for node in ast.walk(ast.parse(path.read_bytes())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            origin = resolve_name("." * node.level + (node.module or ""), package)
            yield origin
            yield from (f"{origin}.{alias.name}" for alias in node.names)


def _path_in_archive(module: str, path: Path) -> str:
    folders = module.replace(".", "/")
    return f"{folders}/__init__.py" if _is_package(module, path) else f"{folders}.py"


def _redirect_imports(source: str) -> str:
    """Return the source with its imports pointed into the archive. A library's stand-in has no submodules."""
    packages, libraries = "|".join(_OPTRACE_PACKAGES), "|".join(_LIBRARIES)
    source = re.sub(rf"(?m)^( *)from ({packages})\b", rf"\1from {PACKAGE}.\2", source)
    source = re.sub(rf"(?m)^( *)from ({libraries})\b[\w.]*", rf"\1from {PACKAGE}.\2", source)
    source = re.sub(rf"(?m)^( *)import ({packages}|{libraries})$", rf"\1from {PACKAGE} import \2", source)
    return source.replace(f'"{_ADAPTER_GROUP}"', f'"{PACKAGE}.adapters"')
