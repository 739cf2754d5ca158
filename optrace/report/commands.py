"""The shell commands that a report's HTML page offers, each of which runs one of its rows again."""

import shlex

from optrace.diagnose.stress.saving import command_line_flags
from optrace.replay.options import DEFAULT_TIMEOUT, ReplayOptions
from optrace.store.case import Case


def flags_for_replay(replay_options: ReplayOptions) -> list[str]:
    """Return the command-line words, such as `["--timeout", "10"]`, that give `optrace replay` these options."""
    words = command_line_flags(replay_options)  # These choose the kernel, the reference and the way of judging.
    if replay_options.golden_folder:  # It has the stored inputs and expected outputs of a suite's cases.
        words += ["--golden", str(replay_options.golden_folder)]
    if replay_options.backend:
        words += ["--backend", replay_options.backend]
    if replay_options.timeout != DEFAULT_TIMEOUT:
        words += ["--timeout", f"{replay_options.timeout:g}"]
    return words


def command_for_case(subcommand: str, case: Case, options: list[str]) -> str:
    """Return the shell command that runs this case. `options` are the words to add at its end.

    If the case is in a suite, which is one file of many cases, the command runs all the suite's cases of that op.
    """
    path = str(case.path)
    words = ["optrace", subcommand, f"./{path}" if path.startswith("-") else path]
    if case.in_suite:
        words.append(f"--ops={case.op}")
    return shlex.join([*words, *options])
