"""A file of the user's that has the name of an installed package, which some library imports."""

import numpy as np
import pytest

from support import cli, record, rows, write

HINT = "kernels.py hides the installed package `kernels`"


@pytest.fixture(autouse=True)
def case(own_folder, monkeypatch, tmp_path):
    write("site-packages/kernels/__init__.py", "def load(): pass")
    write("site-packages/kernels/layers.py", "")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "site-packages"))

    def double(x):
        return 2 * x

    return record(double, np.ones(2)).path


@pytest.mark.parametrize(
    ("library", "impl"),
    [
        ("from kernels import load", "kernels.py"),
        ("import kernels.layers", "kernels.py"),
        ("import kernels; kernels.load()", "other.py"),
        ("try: from kernels import load\nexcept ImportError: raise RuntimeError('no models')", "other.py"),
    ],
)
def test_an_import_that_fails_names_the_file(case, library, impl):
    write("site-packages/library.py", f"{library}\nModel = None")
    write("kernels.py", "from library import Model")
    write("other.py", "from library import Model")
    assert HINT in cli("replay", case, "--impl", impl, status=2).stderr


def test_so_does_an_import_inside_the_kernel(case):
    write("site-packages/library.py", "from kernels import load")
    write("kernels.py", "def double(x):\n    import library")
    (row,) = rows("replay", case, "--impl", "kernels.py", status=1)
    assert HINT in row["reason"]


def test_other_errors_in_such_a_file_do_not_blame_its_name(case):
    write("kernels.py", "from kernels import missing")
    assert "hides" not in cli("replay", case, "--impl", "kernels.py", status=2).stderr
