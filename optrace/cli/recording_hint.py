"""Suggesting a command that records the input values of a call during which a program died.

`optrace watch` saves only the op, shapes and dtypes of a running call. To reproduce a crash, the user has to run the
program again with `--mode 2`, which saves the values too. A `LoggedCall` has `begin`, the line that was logged before
the call ran, and `process`, the process that made the call.
"""

import shlex

from optrace.model.scope.modules import forward_path
from optrace.runtime import adapters
from optrace.runtime.layers import is_layer_case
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
    """Return the words of the `--hook` option that is needed to record this call, or an empty list if none is.

    `--hook torch` records all of PyTorch's built-in ops, for example, and `--hook modules` records each `nn.Module`.
    """
    for framework in adapters.supported_frameworks("builtins"):  # the frameworks whose built-in ops optrace knows
        if adapters.builtin_ops(framework).owns(call.begin.op):
            return ["--hook", framework]
    case = read_logged_case(call.case_path)
    is_module_call = case is not None and is_layer_case(case.record)
    return ["--hook", "modules"] if is_module_call else []
