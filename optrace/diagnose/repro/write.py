"""Writing `repro.py` with the folder of data beside it, and running the script.

The script shows a kernel's failure where optrace is not installed. `ReplayOptions` says which kernel to run, and how to
judge it.
"""

import json
import os
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import msgspec

from optrace.diagnose.repro.archive import ENTRY_POINT, PACKAGE, make_archive
from optrace.diagnose.repro.expected import CASE_FILE, EXPECTED_FILE
from optrace.diagnose.repro.prepare import prepare_script_data
from optrace.model.errors import OptraceError, UsageError
from optrace.model.record import Tensor
from optrace.replay.binding.modules import is_file_name
from optrace.replay.checking.verdict import Verdict
from optrace.replay.options import DEFAULT_TIMEOUT, ReplayOptions
from optrace.store.case import Case
from optrace.store.case_file import encode_json, render_case
from optrace.store.files import create_file, digest

_SCRIPT_NAME = "repro.py"
_DATA_FOLDER = "repro_data"
_LIST_OF_FILES = f"{_DATA_FOLDER}/files.json"  # It has the digest of each file that was written.
_TENSORS_SHOWN = 12
_LONGEST_COMMENT = 110
_START_OF_JSON_VERDICT = b'{"op": '

_SCRIPT = '''"""Shows a kernel's failure. It needs NumPy, the kernel and its framework, and nothing else.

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


def write_repro(case: Case, replay_options: ReplayOptions, folder: Path) -> Path:
    """Write the script and its data, and return the script's path. An earlier script is replaced, with its data."""
    # `world_size` is the number of processes that make the call together, and 0 for an ordinary call.
    if case.record.world_size:
        raise UsageError(f"{case} is a collective case, which a script cannot run: its ranks need optrace replay")
    earlier_files = _files_of_earlier_script(folder)
    # This has the content of the case, the reference's answers (`expectations`), and the files of tensor values.
    data = prepare_script_data(case, replay_options)
    data_files = data.value_files | {
        CASE_FILE: render_case(data.record),
        EXPECTED_FILE: encode_json(data.expectations),
        f"{PACKAGE}.zip": make_archive(),
    }
    files = {f"{_DATA_FOLDER}/{name}": content for name, content in data_files.items()}
    files[_SCRIPT_NAME] = _script_text(case, replay_options).encode()
    files[_LIST_OF_FILES] = encode_json({name: digest(content) for name, content in files.items()})
    for name in files:
        if name not in earlier_files and os.path.lexists(folder / name):
            raise UsageError(
                f"{folder / name} is in the way: it was edited, or is not optrace's; choose another folder"
            )
    for name in earlier_files:
        (folder / name).unlink()
    for name, content in files.items():
        create_file(str(folder / name), content)
    return folder / _SCRIPT_NAME


def _files_of_earlier_script(folder: Path) -> set[str]:
    """Return the files in the folder that an earlier `optrace repro` wrote, and that nobody has changed since."""
    try:
        digests = msgspec.json.decode((folder / _LIST_OF_FILES).read_bytes(), type=dict[str, str])
    except (OSError, msgspec.MsgspecError):
        return set()
    unchanged = {_LIST_OF_FILES}
    for path in (folder / _SCRIPT_NAME, *(folder / _DATA_FOLDER).rglob("*")):
        name = path.relative_to(folder).as_posix()
        if name in digests and path.is_file() and digest(path.read_bytes()) == digests[name]:
            unchanged.add(name)
    return unchanged


def run_repro(script: Path) -> Verdict:
    """Run a script, and return the verdict that it prints."""
    done = subprocess.run([sys.executable, script.absolute(), "--json"], capture_output=True, check=False)
    try:
        # The kernel may have printed something first.
        return Verdict(**json.loads(done.stdout[done.stdout.rindex(_START_OF_JSON_VERDICT) :]))
    except ValueError:
        raise OptraceError(f"{script} does not run:\n{done.stderr.decode(errors='replace')}") from None


def _script_text(case: Case, replay_options: ReplayOptions) -> str:
    """Return the source of `repro.py`.

    A case file may come from anyone, so its text goes only into comments, escaped. All other text comes from the user's
    options, and goes into Python literals.
    """
    module_search = ""
    if not all(map(is_file_name, replay_options.kernel_modules)):
        module_search = f"sys.path.append({os.getcwd()!r})  # where the kernel's module was found\n"
    return _SCRIPT.format(
        data=_DATA_FOLDER,
        package=PACKAGE,
        entry_point=ENTRY_POINT,
        call="\n".join(_as_comment(line) for line in _describe_call(case)),
        module_search=module_search,
        options="".join(f", {name}={value!r}" for name, value in _options_not_default(replay_options).items()),
    )


def _options_not_default(replay_options: ReplayOptions) -> dict[str, Any]:
    """Return the keyword arguments that the script passes to `Repro`, leaving out those that have their defaults."""
    impl = [os.path.abspath(name) if is_file_name(name) else name for name in replay_options.kernel_modules]
    options: dict[str, Any] = {
        "impl": impl,
        "device": replay_options.device,
        "compile": replay_options.compile,
        "criteria": replay_options.criteria,
    }
    options["grad"] = replay_options.requires_gradients
    if replay_options.timeout != DEFAULT_TIMEOUT:
        options["timeout"] = replay_options.timeout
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
    # `group` names the tensor whose storage this one shares.
    if tensor.group not in (None, name):
        facts.append(f"in the memory of {tensor.group}")
    if tensor.role == "out":
        facts.append("an output buffer")
    return ", ".join(facts)


def _as_comment(text: str) -> str:
    escaped = text.encode("unicode_escape").decode()
    return f"# {escaped}" if len(escaped) <= _LONGEST_COMMENT else f"# {escaped[:_LONGEST_COMMENT]}..."
