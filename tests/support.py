"""Running programs and the `optrace` command in real subprocesses."""

import json
import os
import subprocess
import sys
import tempfile
import textwrap
from pathlib import Path

import optrace

ROOT = Path(__file__).parent.parent


def write(path, text):
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(textwrap.dedent(text).lstrip("\n"))
    return path


def python(*args, check=True, **variables):
    """Run Python in the working directory, with these environment variables added."""
    environ = os.environ | {name: str(value) for name, value in variables.items()}
    done = subprocess.run([sys.executable, *map(str, args)], env=environ, capture_output=True, text=True, timeout=900)
    assert not check or done.returncode == 0, done.stdout + done.stderr
    return done


def cli(*args, status=0, **variables):
    """Run `optrace`, which must exit with `status` and print no traceback."""
    done = python("-m", "optrace", *args, check=False, **variables)
    assert done.returncode == status, done.stdout + done.stderr
    assert "Traceback" not in done.stderr, done.stderr
    return done


def rows(*args, status=0, **variables):
    return json.loads(cli(*args, "--json", status=status, **variables).stdout)


def statuses(*args, status=0, **variables):
    return [row["status"] for row in rows("replay", *args, status=status, **variables)]


def record(function, *args, mode=2, **kwargs):
    """Call `function` as an op, and return the case of that call."""
    folder = tempfile.mkdtemp(dir=".")
    with optrace.capture(mode, dir=folder):
        (function if hasattr(function, "__optrace_op__") else optrace.op(function))(*args, **kwargs)
    (case,) = optrace.load(folder)
    return case


def hand_written(path="case.json", **fields):
    return write(path, json.dumps({"format": 1, "op": "f", **fields}))
