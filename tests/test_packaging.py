"""What a user installs: a wheel or a git URL, with no checkout in sight."""

import os
import shutil
import site
import subprocess
import sysconfig
import tomllib
import venv
from pathlib import Path

import pytest

from support import ROOT, python

SETUP = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]
PIP = ("-m", "pip", "--quiet", "--disable-pip-version-check")
OFFLINE = ("--no-deps", "--no-index", "--no-build-isolation", "--no-cache-dir")


def shipped_files():
    """Each source file, by the path that it has once installed."""
    for package, folder in SETUP["package-dir"].items():
        paths = (path for path in (ROOT / folder).rglob("[!.]*") if path.is_file() and path.suffix != ".pyc")
        yield from (package / path.relative_to(ROOT / folder) for path in paths)


def copy_of_the_source():
    """Building in the checkout would leave files there, and could pick up stale ones."""
    source = Path("source").absolute()
    for folder in SETUP["package-dir"].values():
        shutil.copytree(ROOT / folder, source / folder, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", "LICENSE", ".gitignore"):
        shutil.copy(ROOT / name, source)
    return source


def wheel(source):
    python(*PIP, "wheel", *OFFLINE, source)
    return next(Path().glob("optrace_kit-*.whl"))


def git_url(source):
    author = ("-c", "user.name=test", "-c", "user.email=test@example.com", "-c", "commit.gpgsign=false")
    for command in (["init"], ["add", "."], ["commit", "-m", "test"]):
        subprocess.run(["git", "-C", source, *author, *command], check=True, capture_output=True)
    return f"git+{source.as_uri()}"


def environment_with(requirement):
    """A new one that borrows this one's dependencies. A borrowed folder's `.pth` files, which make an install
    editable, do not apply."""
    home = Path("venv").absolute()
    venv.create(home, symlinks=True)
    packages = Path(sysconfig.get_path("purelib", "venv", {"base": home}))
    (packages / "borrowed.pth").write_text("\n".join(site.getsitepackages()))
    subprocess.run([home / "bin/python", *PIP, "install", *OFFLINE, "--ignore-installed", requirement], check=True)
    return home, packages


@pytest.mark.parametrize("publish", [wheel, git_url])
def test_an_installed_copy_runs_the_demo(publish):
    source = copy_of_the_source()
    home, packages = environment_with(publish(source))
    shutil.rmtree(source)
    assert [path for path in shipped_files() if not (packages / path).is_file()] == []

    def run(*command):
        environ = {"PATH": f"{home / 'bin'}{os.pathsep}{os.defpath}"}
        return subprocess.run(command, env=environ, stdout=subprocess.PIPE, text=True, check=True).stdout

    imported = run("python", "-c", "import optrace, optrace_adapters as a; print(optrace.__file__, a.__file__)")
    assert imported.count(str(packages)) == 2
    output = run("sh", shutil.copytree(ROOT / "examples/demo", "demo") + "/run.sh")
    assert "6 fail" in output
    assert "9 cases: 9 pass" in output
