"""`optrace ls` counts what is on disk, and names the call that never finished."""

import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np

import optrace
from support import ROOT, cli, hand_written, python, rows, write

LARGE = np.arange(10_000.0)


def corpus():
    with optrace.capture(2, dir="."):
        for name, x in (("copy", LARGE), ("copy", LARGE), ("copy", LARGE[:3]), ("clone", LARGE)):
            optrace.op(name)(lambda x: x.copy())(x)


def table(*args, **options):
    return {line.split()[0]: line.split()[1:] for line in cli("ls", *args, **options).stdout.splitlines() if line}


def test_cases_and_calls_are_counted_by_op():
    corpus()
    counts = {op: cells[:3] for op, cells in table().items() if op != "op"}
    assert counts == {"clone": ["1", "1", "1"], "copy": ["2", "2", "3"], "total": ["3", "3", "4"]}


def test_a_value_file_that_ops_share_counts_once():
    corpus()
    size = LARGE.nbytes + sum(case.path.stat().st_size for case in optrace.load())
    assert table()["total"][3:] == [f"{size / 1000:.3g}", "kB"]


def test_json_has_a_row_a_case():
    corpus()
    found = rows("ls", "--ops", "copy")
    assert [row["path"] for row in found] == [str(case.path) for case in optrace.load(ops="copy")]
    assert sorted((row["op"], row["calls"], row["status"]) for row in found) == [("copy", 1, "ok"), ("copy", 2, "ok")]


def test_every_kind_of_path():
    corpus()
    (case,) = optrace.load(ops="clone")
    for path in (".", "gen_case", case.path.parent, case.path, case.path.parent / "data/.."):
        assert [row["calls"] for row in rows("ls", path) if row["id"] == case.id] == [1]
    assert len(rows("ls", shutil.copytree("gen_case/copy", "elsewhere"))) == 2
    assert rows("ls", ROOT / "examples/collectives/suite.json")


def test_damage_is_named_and_the_rest_is_listed():
    corpus()
    write("gen_case/copy/torn.json", '{"format": 1, ')
    next(Path("gen_case/clone/data").iterdir()).unlink()
    done = cli("ls", status=2)
    assert "torn.json: the file is truncated" in done.stderr
    assert re.search(r"clone_\w+\.json: the value file \S+ is missing", done.stderr)
    assert table(status=2)["total"][0] == "3"


def test_nothing_to_list():
    assert "gen_case: no such file or folder" in cli("ls", status=2).stderr
    corpus()
    assert "copy" in cli("ls", "--ops", "cpoy", status=2).stderr


def test_a_name_cannot_command_the_terminal():
    assert "?[2J[bold]x" in cli("ls", hand_written(op="\x1b[2J[bold]x")).stdout


def test_the_printed_command_captures_the_values_of_a_fatal_call():
    program = """
        import os
        import numpy as np
        import optrace

        @optrace.op
        def fatal(x):
            return os._exit(9) if x[0] else x

        optrace.op("other")(np.abs)(fatal(np.zeros(3)))
        fatal(np.ones(3))
    """
    python(write("my program.py", program), GEN_CASE=1, check=False)
    text = cli("ls").stdout
    assert "unfinished: fatal, called at " in text
    assert "my program.py:10 by process" in text
    shutil.rmtree("gen_case")
    path = f"PATH={shlex.quote(os.path.dirname(sys.executable))}"
    command = text.partition("capture its values: ")[2].replace("<your command>", "python 'my program.py'")
    assert subprocess.run(f"{path} {command}", shell=True).returncode == 9
    found = sorted((row["op"], row["status"], row["values"]) for row in rows("ls"))
    assert found == [("fatal", "ok", True), ("fatal", "unfinished", True)]
    assert "capture its values" not in cli("ls").stdout


def test_an_unreadable_file_is_a_row():
    corpus()
    write("gen_case/copy/torn.json", '{"format": 1, ')
    *listed, torn = rows("ls", status=2)
    assert (torn["id"], torn["status"], "truncated" in torn["reason"]) == ("torn", "unreadable", True)
    assert torn.keys() == listed[0].keys() | {"reason"}


def test_linked_files_are_listed():
    corpus()
    shutil.copytree("gen_case", "linked", copy_function=lambda source, link: os.symlink(Path(source).resolve(), link))
    assert [row["bytes"] for row in rows("ls", "linked")] == [row["bytes"] for row in rows("ls")]
