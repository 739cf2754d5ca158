"""Writing `repro.py` with the folder of data beside it, and running the script."""

import json
import os
import shutil
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from optrace.diagnose.repro.archive import ENTRY_POINT, PACKAGE, make_archive
from optrace.diagnose.repro.expected import CASE_FILE, EXPECTED_FILE
from optrace.diagnose.repro.prepare import prepare_script_data
from optrace.model.errors import OptraceError, UsageError
from optrace.model.record import Tensor
from optrace.replay.binding.modules import is_file_name
from optrace.replay.checking.verdict import Verdict
from optrace.replay.plan import DEFAULT_TIMEOUT, Plan
from optrace.store.case import Case
from optrace.store.case_file import encode_json, render_head, render_tail
from optrace.store.files import create_file

_DATA_FOLDER = "repro_data"
_TENSORS_SHOWN = 12
_LONGEST_COMMENT = 110
_START_OF_JSON_VERDICT = b'{"op": '

# A script is known to be optrace's own by this first line.
_FIRST_LINE = '"""Shows a kernel\'s failure. It needs NumPy, the kernel and its framework, and nothing else.\n'
_SCRIPT = '''{first_line}
The exit status is 1 while the failure is there, 0 once it is fixed, and 2 if the kernel cannot be judged.
"""

import sys
from pathlib import Path

{call}

DATA = Path(__file__).resolve().parent / "{data}"  # the inputs and the expected outputs
sys.path.insert(0, str(DATA / "{package}.zip"))  # source that rebuilds the tensors and compares the results
{module_search}
from {package}.{entry_point} import Repro

repro = Repro(DATA{options})
# To call the kernel yourself: args, kwargs = repro.case.arguments()

if __name__ == "__main__":
    sys.exit(repro.main())
'''


def write_repro(case: Case, plan: Plan, folder: Path) -> Path:
    """Write the script and its data, and return the script's path. An earlier script is replaced, with its data."""
    if case.record.world_size:
        raise UsageError(f"{case} is a collective case, which a script cannot run: its ranks need optrace replay")
    script, data_folder = folder / "repro.py", folder / _DATA_FOLDER
    _check_replaceable(script, data_folder)
    data = prepare_script_data(case, plan)
    contents = data.value_files | {
        CASE_FILE: render_head(data.record) + render_tail(data.record.outcome),
        EXPECTED_FILE: encode_json(data.expectations),
        f"{PACKAGE}.zip": make_archive(),
    }
    folder.mkdir(parents=True, exist_ok=True)
    if data_folder.exists():
        shutil.rmtree(data_folder)
    script.write_text(_script_text(case, plan), "utf-8")
    for name, content in contents.items():
        create_file(str(data_folder / name), content)
    return script


def run_repro(script: Path) -> Verdict:
    """Run a script, and return the verdict that it prints."""
    done = subprocess.run([sys.executable, script.absolute(), "--json"], capture_output=True, check=False)
    try:
        # The kernel may have printed something first.
        return Verdict(**json.loads(done.stdout[done.stdout.rindex(_START_OF_JSON_VERDICT) :]))
    except ValueError:
        raise OptraceError(f"{script} does not run:\n{done.stderr.decode(errors='replace')}") from None


def _check_replaceable(script: Path, data_folder: Path) -> None:
    if script.is_file() and script.read_bytes().startswith(_FIRST_LINE.encode()):
        return
    for path in (script, data_folder):
        if path.exists():
            raise UsageError(f"{path} is in the way, and optrace repro may not have written it; choose another folder")


def _script_text(case: Case, plan: Plan) -> str:
    """Text from the case goes only into comments, escaped. All other text is the user's own, and goes into literals."""
    module_search = ""
    if not all(map(is_file_name, plan.impl)):
        module_search = f"sys.path.append({os.getcwd()!r})  # where the kernel's module was found\n"
    return _SCRIPT.format(
        first_line=_FIRST_LINE,
        data=_DATA_FOLDER,
        package=PACKAGE,
        entry_point=ENTRY_POINT,
        call="\n".join(_as_comment(line) for line in _describe_call(case)),
        module_search=module_search,
        options="".join(f", {name}={value!r}" for name, value in _options_not_default(plan).items()),
    )


def _options_not_default(plan: Plan) -> dict[str, Any]:
    impl = [os.path.abspath(name) if is_file_name(name) else name for name in plan.impl]
    options: dict[str, Any] = {"impl": impl, "device": plan.device, "compile": plan.compile, "criteria": plan.criteria}
    if plan.timeout != DEFAULT_TIMEOUT:
        options["timeout"] = plan.timeout
    return {name: value for name, value in options.items() if value}


def _describe_call(case: Case) -> Iterator[str]:
    yield f"The call: {case.format_call()}"
    tensors = list(case.record.tensors.items())
    for name, tensor in tensors[:_TENSORS_SHOWN]:
        yield f"    {name}: {_describe_tensor(name, tensor)}"
    if len(tensors) > _TENSORS_SHOWN:
        yield f"    and {len(tensors) - _TENSORS_SHOWN} more tensors"


def _describe_tensor(name: str, tensor: Tensor) -> str:
    facts = [f"{tensor.framework} {tensor}" if tensor.framework else str(tensor)]
    if tensor.offset:
        facts.append(f"at byte {tensor.offset}")
    if tensor.group not in (None, name):
        facts.append(f"in the memory of {tensor.group}")
    if tensor.role == "out":
        facts.append("an output buffer")
    return ", ".join(facts)


def _as_comment(text: str) -> str:
    escaped = text.encode("unicode_escape").decode()
    return f"# {escaped}" if len(escaped) <= _LONGEST_COMMENT else f"# {escaped[:_LONGEST_COMMENT]}..."
