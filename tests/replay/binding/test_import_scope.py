"""A kernel and its reference each run their own code, even where their files have the same names."""

from pathlib import Path

import pytest

from replay_support import record_double_and_shift
from support import cli, statuses, write

cases = pytest.fixture(record_double_and_shift, autouse=True)

# Each layout has a module for each side, and a file with that side's factor.
LAYOUTS = {
    "a sibling": ("{side}/helpers.py", "from helpers import FACTOR\ndef double(x): return x * FACTOR"),
    "a package": ("{side}/lib/core.py", "import lib.core\ndef double(x): return x * lib.core.FACTOR"),
    "a late import": ("{side}/helpers.py", "def double(x):\n import helpers\n return x * helpers.FACTOR"),
    "a checkout on sys.path": (
        "checkouts/{side}/helpers.py",
        "import sys\nsys.path.insert(0, 'checkouts/{side}')\nimport helpers\ndef double(x): return x * helpers.FACTOR",
    ),
}


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("flags", [(), ("--no-isolate",)])
def test_files_of_one_name_are_kept_apart(layout, flags):
    path, source = LAYOUTS[layout]
    for side, factor in (("wrong", 3), ("right", 2), ("also_right", 2)):
        write(path.format(side=side), f"FACTOR = {factor}")
        write(f"{side}/ops.py", source.format(side=side))
    options = ("--ops", "double", "--ref", "right/ops.py", *flags)
    assert set(statuses("--impl", "wrong/ops.py", *options, status=1)) == {"fail"}
    assert set(statuses("--impl", "also_right/ops.py", *options)) == {"pass"}


def test_two_checkouts_of_a_package_with_files_that_only_import_from_them():
    for side, factor in (("new", 3), ("old", 2)):
        write(f"{side}/lib/__init__.py", "")
        write(f"{side}/lib/core.py", f"def double(x): return x * {factor}")
        write(f"{side}/ops.py", "from lib.core import double")
    assert set(statuses("--ops", "double", "--impl", "new/ops.py", "--ref", "old/ops.py", status=1)) == {"fail"}


@pytest.mark.parametrize(
    "modules", [("--impl", "lib.core", "--ref", "near/ops.py"), ("--impl", "near/ops.py", "--ref", "lib.core")]
)
def test_an_installed_package_and_a_checkout_of_it(modules):
    for folder, factor in (("installed", 3), ("near", 2)):
        write(f"{folder}/lib/__init__.py", "")
        write(f"{folder}/lib/core.py", f"def double(x): return x * {factor}")
    write("near/ops.py", "import lib.core\ndef double(x): return lib.core.double(x)")
    assert set(statuses("--ops", "double", *modules, status=1, PYTHONPATH="installed")) == {"fail"}


def test_a_file_that_both_sides_find_is_loaded_once():
    write("common/shared.py", "open('loads', 'a').write('x')")
    for side in ("new", "old"):
        write(f"{side}/ops.py", "import shared\ndef double(x): return x + x")
    assert set(statuses("--ops", "double", "--impl", "new/ops.py", "--ref", "old/ops.py", PYTHONPATH="common")) == {
        "pass"
    }
    assert Path("loads").read_text() == "x"


@pytest.mark.parametrize("flags", [(), ("--no-isolate",)])
def test_a_module_or_a_kernel_that_changes_the_working_folder_loses_no_case(flags):
    write("data/factor", "2")
    source = """
        import os
        os.chdir("data")
        def double(x):
            factor = int(open("factor").read())
            os.chdir("/")
            return x * factor
        def shift(x): return x
    """
    write("reference.py", "def double(x): return x + x")
    found = statuses("--impl", write("kernel.py", source), "--ref", "reference.py", *flags, status=1)
    assert found == ["pass"] * 6 + ["fail"] * 6


@pytest.mark.parametrize("imports", ["from lib.constants import FACTOR", "from .constants import FACTOR"])
def test_a_file_in_a_package_imports_its_own_checkout(imports):
    for side, factor in (("new", 3), ("old", 2)):
        write(f"{side}/lib/__init__.py", "")
        write(f"{side}/lib/constants.py", f"FACTOR = {factor}")
        write(f"{side}/lib/core.py", f"{imports}\ndef double(x): return x * FACTOR")
    options = ("--ops", "double", "--impl", "new/lib/core.py")
    assert set(statuses(*options, status=1, PYTHONPATH="old")) == {"fail"}
    assert set(statuses(*options, "--ref", "old/lib/core.py", status=1, PYTHONPATH="new")) == {"fail"}


def test_two_versions_of_one_custom_op_are_refused():
    pytest.importorskip("torch")
    source = """
        import torch
        @torch.library.custom_op("mine::double", mutates_args=())
        def double(x: torch.Tensor) -> torch.Tensor: return x * {}
    """
    modules = ("--impl", write("new.py", source.format(3)), "--ref", write("old.py", source.format(2)))
    assert "registers the op mine::double again" in cli("replay", *modules, status=2).stderr
