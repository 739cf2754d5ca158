"""Reading the values of pytest's `--optrace-*` options."""

import os
from pathlib import Path

import pytest

from optrace.formats.load import case_files, default_path
from optrace.model.criteria import parse_criteria
from optrace.model.errors import UsageError
from optrace.replay.options import DEFAULT_TIMEOUT, LONGEST_TIMEOUT, ReplayOptions


def read_replay_options(config: pytest.Config) -> ReplayOptions:
    """Return the options that say which kernels to run, and how to judge them. Raises `UsageError` for a bad value."""
    options = config.option
    timeout = DEFAULT_TIMEOUT if options.optrace_timeout is None else options.optrace_timeout
    if not 0 < timeout <= LONGEST_TIMEOUT:
        raise UsageError(f"--optrace-timeout must be above 0 and at most {LONGEST_TIMEOUT:g}, not {timeout:g}")
    return ReplayOptions(
        kernel_modules=tuple(options.optrace_impl),
        reference_names=tuple(options.optrace_ref),
        device=options.optrace_device,
        compile=options.optrace_compile,
        requires_gradients=options.optrace_grad,
        criteria=parse_criteria(options.optrace_criteria),
        timeout=timeout,
        golden_folder=absolute_path(config, options.optrace_golden) if options.optrace_golden else None,
        backend=options.optrace_backend,
    )


def absolute_path(config: pytest.Config, path: str | Path) -> Path:
    """Return the path as an absolute one. A relative path counts from the folder in which pytest was started."""
    return config.invocation_params.dir / Path(path).expanduser()


def find_case_files(config: pytest.Config) -> list[Path]:
    """Return the files that `--optrace-cases` names. Each comes once, even if the given paths overlap."""
    file_by_real_path = {}
    for path in config.getoption("optrace_cases") or [default_path()]:
        for file in case_files(absolute_path(config, path)):
            file_by_real_path[os.path.realpath(file)] = file
    return list(file_by_real_path.values())
