"""Groups of options that several commands share.

A group is a dataclass, whose fields are declared like the parameters of a typer command. A command takes the whole
group as one parameter.
"""

from collections.abc import Callable
from dataclasses import dataclass, fields, is_dataclass
from functools import wraps
from inspect import Parameter, Signature, signature
from typing import Any

from optrace.cli import options
from optrace.model.criteria import parse_criteria
from optrace.replay.options import DEFAULT_TIMEOUT, ReplayOptions


@dataclass
class CaseChoice:
    """The path and the options that choose which test cases a command works on.

    The last four choose by where the recorded program made the call: in which turns of its main loop (steps), layers of
    its model (modules), processes (ranks), and in which execution of the program (run).
    """

    path: options.CasePath = None
    ops: options.Ops = None
    steps: options.Steps = None
    modules: options.Modules = None
    ranks: options.Ranks = None
    run: options.OnlyRun = None


@dataclass
class KernelFlags:
    """The options that say which kernels to run, and how to judge their results."""

    impl: options.Impl = None  # the modules with the kernels to test
    ref: options.Ref = None  # the modules with trusted implementations to compare them with
    device: options.Device = None
    compile: options.Compile = False  # whether to run the kernels through their framework's compiler
    grad: options.Grad = False  # whether every float input must get the right gradient
    criteria: options.CriteriaText = None  # limits on the error, such as "diff1=3e-3"
    golden: options.Golden = None  # a folder of saved inputs and outputs, for cases that have no values
    timeout: options.Timeout = DEFAULT_TIMEOUT  # in seconds, for one call

    def to_replay_options(self) -> ReplayOptions:
        """Return these options for the code that runs kernels. Raises `UsageError` if the criteria are not valid."""
        return ReplayOptions(
            kernel_modules=tuple(self.impl or ()),
            reference_names=tuple(self.ref or ()),
            device=self.device,
            compile=self.compile,
            requires_gradients=self.grad,
            criteria=parse_criteria(self.criteria),
            golden_folder=self.golden,
            timeout=self.timeout,
        )


def expand_option_groups(command: Callable[..., None]) -> Callable[..., None]:
    """Return the command with a parameter for each field of its groups, since typer knows nothing of groups."""
    groups: dict[str, Any] = {}
    parameters: list[Parameter] = []
    for name, parameter in signature(command).parameters.items():
        if isinstance(parameter.annotation, type) and is_dataclass(parameter.annotation):
            groups[name] = parameter.annotation
            parameters += signature(parameter.annotation).parameters.values()
        else:
            parameters.append(parameter)

    @wraps(command)
    def expanded(**values: Any) -> None:
        for name, group in groups.items():
            values[name] = group(**{field.name: values.pop(field.name) for field in fields(group)})
        command(**values)

    # As keywords, parameters with and without defaults may come in any order.
    keywords = [parameter.replace(kind=Parameter.KEYWORD_ONLY) for parameter in parameters]
    expanded.__signature__ = Signature(keywords)  # type: ignore[attr-defined]
    return expanded
