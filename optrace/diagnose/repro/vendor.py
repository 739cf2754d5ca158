"""Packing the source of optrace's executor and adapters into an archive that Python can import from."""

import io
import re
import zipfile
from collections.abc import Iterator
from importlib.metadata import entry_points
from importlib.util import find_spec
from pathlib import Path

from optrace.diagnose.repro import bits

PACKAGE = "repro_lib"  # everything lies under it, so that it neither hides nor needs what is installed

_HERE = Path(__file__).parent
_LAYERS = ("model", "runtime", "store", "metrics", "replay")
_OWN = ("__init__", "bits", "expected", "standalone")
_LIBRARIES = ("msgspec", "xxhash", "ml_dtypes")
_GROUP = "optrace.adapters"


def archive(frameworks: set[str]) -> bytes:
    """With the adapters of these frameworks, and those that come in the same packages."""
    points = {point.name: point.module for point in entry_points(group=_GROUP)}
    homes = {module.partition(".")[0] for name, module in points.items() if name in frameworks}
    listed = [f"{name} = {PACKAGE}.{module}" for name, module in points.items() if module.partition(".")[0] in homes]
    texts = {
        f"{PACKAGE}/__init__.py": "",
        f"{PACKAGE}/optrace/diagnose/repro/{bits.TABLES}": bits.tables(),
        f"{PACKAGE}-1.dist-info/METADATA": f"Name: {PACKAGE}\nVersion: 1\n",
        f"{PACKAGE}-1.dist-info/entry_points.txt": "\n".join([f"[{PACKAGE}.adapters]", *listed, ""]),
    }
    for name, path in (*_core(), *_adapters(homes)):
        texts[f"{PACKAGE}/{name}"] = _relocated(path.read_text("utf-8"), {"optrace", *homes})
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as packed:
        for name, text in sorted(texts.items()):
            packed.writestr(zipfile.ZipInfo(name), text, zipfile.ZIP_DEFLATED)
    return buffer.getvalue()


def _core() -> Iterator[tuple[str, Path]]:
    root = _HERE.parent.parent
    own = [_HERE.parent / "__init__.py", *(_HERE / f"{name}.py" for name in _OWN)]
    for path in (*own, *(path for layer in _LAYERS for path in (root / layer).rglob("*.py"))):
        yield f"optrace/{path.relative_to(root).as_posix()}", path
    yield "optrace/__init__.py", _HERE / "standin_optrace.py"
    yield from ((f"{name}.py", _HERE / f"standin_{name}.py") for name in _LIBRARIES)


def _adapters(homes: set[str]) -> Iterator[tuple[str, Path]]:
    for home in homes:
        spec = find_spec(home)
        assert spec and spec.origin
        if spec.submodule_search_locations is None:
            yield f"{home}.py", Path(spec.origin)
        else:
            folder = Path(spec.origin).parent
            yield from ((f"{home}/{path.relative_to(folder).as_posix()}", path) for path in folder.rglob("*.py"))


def _relocated(source: str, packages: set[str]) -> str:
    """The source with its imports pointed into the archive. A stand-in is one module, whatever it stands for."""
    own, libraries = "|".join(packages), "|".join(_LIBRARIES)
    source = re.sub(rf"(?m)^( *)from ({own})\b", rf"\1from {PACKAGE}.\2", source)
    source = re.sub(rf"(?m)^( *)from ({libraries})\b[\w.]*", rf"\1from {PACKAGE}.\2", source)
    source = re.sub(rf"(?m)^( *)import ({own}|{libraries})$", rf"\1from {PACKAGE} import \2", source)
    return source.replace(f'"{_GROUP}"', f'"{PACKAGE}.adapters"')
