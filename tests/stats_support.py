"""Recording with `--stats`, and asking the commands about the result in the test's own process, which is quick."""

import json

from typer import Typer
from typer.testing import CliRunner

import optrace
from optrace.cli import diff, log

app = Typer()
app.command("diff")(diff.command)
app.command("log")(log.command)

identity = optrace.op("identity")(lambda value: value)


def capture(folder, program, *args, mode=1, hooks=(), **kwargs):
    with optrace.capture(mode, dir=folder, hooks=hooks, stats=True):
        return program(*args, **kwargs)


def run(*args, status=0):
    """Return what the command prints. It must exit with `status`."""
    result = CliRunner().invoke(app, list(map(str, args)), catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result.stdout


def rows(*args, status=0):
    return json.loads(run(*args, "--json", status=status))


def logged_stats(folder):
    """Return the fingerprints of each call's outputs, by name, as `optrace log --json` shows them."""
    return [row["stats"] for row in rows("log", folder)]


def fingerprints(*tensors):
    """Return the logged fingerprint of each tensor."""
    capture("fingerprints", lambda: [identity(tensor) for tensor in tensors])
    return [stats["value"] for stats in logged_stats("fingerprints")][-len(tensors) :]


def origins(status=1):
    """Return the status, the op and the reason of each call at which `optrace diff a b` sees a difference begin."""
    found = rows("diff", "a", "b", status=status)
    return [
        (row["status"], row["op"], row["reason"]) for row in found if row["status"] in ("cause", "inputs", "random")
    ]
