"""Writing `repro.py` and its data, and running it."""

import json
import os
import shutil
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from optrace.diagnose.repro.bake import Baked, bake
from optrace.diagnose.repro.expected import CASE_FILE, EXPECTED_FILE
from optrace.diagnose.repro.vendor import PACKAGE, archive
from optrace.model.errors import OptraceError, UsageError
from optrace.model.nodes import format_node
from optrace.model.record import Record, Tensor
from optrace.replay.checking.verdict import Verdict
from optrace.replay.plan import TIMEOUT, Plan
from optrace.store.case import Case
from optrace.store.case_file import encode_json, render_head, render_tail
from optrace.store.files import create_file

_DATA = "repro_data"
_SHOWN_TENSORS, _WIDTH = 12, 110
_HEADER = '"""Shows a kernel\'s failure. It needs NumPy, the kernel and its framework, and nothing else.\n'
_SCRIPT = '''{header}
The exit status is 1 while the failure is there, 0 once it is fixed, and 2 if the kernel cannot be judged.
"""

import sys
from pathlib import Path

{call}

DATA = Path(__file__).resolve().parent / "{data}"  # the inputs and the expected outputs
sys.path.insert(0, str(DATA / "{package}.zip"))  # source that rebuilds the tensors and compares the results
{search}
from {package}.optrace.diagnose.repro.standalone import Repro

repro = Repro(DATA{options})

# To call the kernel yourself: args, kwargs = repro.case.arguments()

if __name__ == "__main__":
    sys.exit(repro.main())
'''


def write_repro(case: Case, plan: Plan, folder: Path) -> Path:
    """Returns the script. An earlier one is replaced, with its data."""
    if case.record.world_size:
        raise UsageError(f"{case} is a collective case, which a script cannot run: its ranks need optrace replay")
    script, data = folder / "repro.py", folder / _DATA
    _check_replaceable(script, data)
    baked = bake(case, plan)
    contents = _contents(baked)
    folder.mkdir(parents=True, exist_ok=True)
    if data.exists():
        shutil.rmtree(data)
    script.write_text(_script(baked.record, plan), "utf-8")
    for name, content in contents.items():
        create_file(str(data / name), content)
    return script


def run_repro(script: Path) -> Verdict:
    """What the script says now."""
    done = subprocess.run([sys.executable, script.absolute(), "--json"], capture_output=True, check=False)
    try:
        return Verdict(**json.loads(done.stdout[done.stdout.rindex(b'{"op": ') :]))
    except ValueError:
        raise OptraceError(f"{script} does not run:\n{done.stderr.decode(errors='replace')}") from None


def _check_replaceable(script: Path, data: Path) -> None:
    is_ours = script.is_file() and script.read_bytes().startswith(_HEADER.encode())
    for path in () if is_ours else (script, data):
        if path.exists():
            raise UsageError(f"{path} is in the way, and optrace repro may not have written it; choose another folder")


def _contents(baked: Baked) -> dict[str, Any]:
    return baked.files | {
        CASE_FILE: render_head(baked.record) + render_tail(baked.record.outcome),
        EXPECTED_FILE: encode_json(baked.expected),
        f"{PACKAGE}.zip": archive(baked.frameworks),
    }


def _script(record: Record, plan: Plan) -> str:
    """Text from the case goes into comments, escaped. All else is the user's own, and goes into literals."""
    files = [name for name in plan.impl if os.path.isfile(name) and (name.endswith(".py") or os.sep in name)]
    impl = [os.path.abspath(name) if name in files else name for name in plan.impl]
    given: dict[str, Any] = {"impl": impl, "device": plan.device, "compile": plan.compile, "criteria": plan.criteria}
    given["timeout"] = plan.timeout != TIMEOUT and plan.timeout
    return _SCRIPT.format(
        header=_HEADER,
        data=_DATA,
        package=PACKAGE,
        call="\n".join(f"# {_one_line(line)}" for line in _described(record)),
        search=f"sys.path.append({os.getcwd()!r})  # where the kernel's module was found\n" * (len(files) < len(impl)),
        options="".join(f", {name}={value!r}" for name, value in given.items() if value),
    )


def _described(record: Record) -> Iterator[str]:
    arguments = [
        *map(format_node, record.args),
        *(f"{name}={format_node(node)}" for name, node in record.kwargs.items()),
    ]
    yield f"The call: {record.op}({', '.join(arguments)})"
    for name, tensor in list(record.tensors.items())[:_SHOWN_TENSORS]:
        yield f"    {name}: {', '.join(filter(None, _facts(name, tensor)))}"
    if len(record.tensors) > _SHOWN_TENSORS:
        yield f"    and {len(record.tensors) - _SHOWN_TENSORS} more tensors"


def _facts(name: str, tensor: Tensor) -> Iterator[str]:
    yield f"{tensor.framework or ''} {tensor}".strip()
    yield f"at byte {tensor.offset}" if tensor.offset else ""
    yield f"in the memory of {tensor.group}" if tensor.group not in (None, name) else ""
    yield "an output buffer" if tensor.role == "out" else ""


def _one_line(text: str) -> str:
    escaped = text.encode("unicode_escape").decode()
    return escaped if len(escaped) <= _WIDTH else f"{escaped[:_WIDTH]}..."
