"""What to tell the user about a call during which a watched process died. Only its signature is on disk, no values."""

import shlex

from optrace.model.scope.modules import forward_path
from optrace.runtime import adapters
from optrace.runtime.layers import kind_of
from optrace.store.log.logged_call import LoggedCall, read_logged_case


def recording_command(call: LoggedCall) -> str:
    """Return the command that records the values of this call, and of few others."""
    begin = call.begin
    words = ["optrace", "run", "--mode", "2", *_hook_option(call), "--ops", begin.op, "--steps", str(begin.step)]
    if module := forward_path(begin.module):
        words += ["--modules", module]
    if call.process.rank:
        words += ["--ranks", str(call.process.rank)]
    return f"{shlex.join(words)} <your script>"


def _hook_option(call: LoggedCall) -> list[str]:
    for framework in adapters.frameworks("builtins"):
        if adapters.builtins(framework).owns(call.begin.op):
            return ["--hook", framework]
    case = read_logged_case(call.case_path)
    return ["--hook", "modules"] if case is not None and kind_of(case.record) == "layer" else []
