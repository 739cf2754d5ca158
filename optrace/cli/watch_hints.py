"""The command to suggest for a call during which a process of `optrace watch` died.

Only the call's signature is on disk, so the user has to record its values, which `--mode 2` does. A `LoggedCall` has
the log's entry for the `begin` of the call, and the `process` that made it.
"""

import shlex

from optrace.model.scope.modules import forward_path
from optrace.runtime import adapters
from optrace.runtime.layers import layer_or_tap_kind
from optrace.store.log.logged_call import LoggedCall, read_logged_case


def recording_command(call: LoggedCall) -> str:
    """Return the command that records the values of this call, and of few others."""
    begin = call.begin
    words = ["optrace", "run", "--mode", "2", *_hook_option(call), "--ops", begin.op, "--steps", str(begin.step)]
    if module := forward_path(begin.module):  # the layer's path, without the suffix that a backward pass adds
        words += ["--modules", module]
    if call.process.rank:
        words += ["--ranks", str(call.process.rank)]
    return f"{shlex.join(words)} <your script>"


def _hook_option(call: LoggedCall) -> list[str]:
    """Return the `--hook` option that the call needs in order to be seen, if it is a framework's own op or a layer."""
    for framework in adapters.supported_frameworks("builtins"):
        if adapters.builtin_ops(framework).owns(call.begin.op):
            return ["--hook", framework]
    case = read_logged_case(call.case_path)
    return ["--hook", "modules"] if case is not None and layer_or_tap_kind(case.record) == "layer" else []
