"""The three processes that time cases: one for kernels, one for references, and the referee's.

A *reference* is the trusted function with which a kernel is compared. The *referee* draws the values of timed calls,
and judges their results. A `Timer` times the calls that its own child process makes. An `ObjectInChild` is a child
process that holds one object, and runs its methods on request.
"""

from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory, mkdtemp
from typing import NamedTuple

from optrace.diagnose.bench.referee import Referee
from optrace.diagnose.bench.service import ObjectInChild
from optrace.diagnose.bench.timer import Timer
from optrace.replay.monitor import ProcessStage
from optrace.replay.options import ReplayOptions


class BenchProcesses(NamedTuple):
    """The processes, each of which starts when it is first needed, and the folder through which they pass tensors."""

    options: ReplayOptions
    folder: Path
    kernel_timer: Timer
    reference_timer: Timer
    referee: ObjectInChild[Referee]


@contextmanager
def open_processes(options: ReplayOptions) -> Iterator[BenchProcesses]:
    """Give the processes for the `with` block. Afterwards they are ended, and their files are deleted."""
    # A timer calls the functions in `kernel_modules`, so the references are put there for their timer. A timer's
    # `ProcessStage` says whether a crash is blamed on a kernel or on a reference.
    references_as_kernels = replace(
        options, kernel_modules=options.reference_modules, reference_names=(), compile=False
    )
    with TemporaryDirectory(prefix="optrace-bench-") as folder_name, ExitStack() as stack:
        folder = Path(folder_name)
        kernel = stack.enter_context(closing(make_kernel_timer(options, folder)))
        reference = stack.enter_context(closing(Timer(references_as_kernels, ProcessStage.RUNNING_REFERENCE, folder)))
        referee = stack.enter_context(closing(ObjectInChild(partial(Referee, Path(mkdtemp(dir=folder))), options)))
        yield BenchProcesses(options, folder, kernel, reference, referee)


def make_kernel_timer(options: ReplayOptions, folder: Path) -> Timer:
    """Return a timer whose process imports the kernels' modules, and none of the references'."""
    return Timer(replace(options, reference_names=()), ProcessStage.RUNNING_KERNEL, folder)
