"""Running repro scripts in a Python that has the frameworks, but neither optrace nor its libraries."""

import shutil
from pathlib import Path

import numpy as np

from support import cli, python, write

ABSENT = ("optrace", "msgspec", "xxhash", "ml_dtypes", "wrapt", "structlog", "zstandard", "typer", "rich")


def bare(*args, keep=()):
    site = Path("site").absolute()
    if not site.exists():
        site.mkdir()
        for path in Path(np.__file__).parent.parent.iterdir():
            if not path.name.startswith(tuple(set(ABSENT) - set(keep))):
                (site / path.name).symlink_to(path)
    return python("-SB", *args, check=False, PYTHONPATH=site)


def fails_until_fixed(case, wrong, right, *flags, keep=()):
    """Returns what the script printed for the wrong kernel."""
    write("kernel.py", wrong)
    cli("repro", case.path, "--impl", "kernel.py", *flags, "-o", "bug")
    shutil.rmtree(case.path.parent)
    Path("reference.py").unlink(missing_ok=True)
    before = bare("bug/repro.py", keep=keep)
    assert before.returncode == 1, before.stdout + before.stderr
    write("kernel.py", f"{right}\n")
    after = bare("bug/repro.py", keep=keep)
    assert after.returncode == 0, after.stdout + after.stderr
    return before.stdout
