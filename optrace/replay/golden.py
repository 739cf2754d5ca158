"""Making a golden: the inputs of a suite's case, and the outputs that a reference gives for them, saved as files.

A *suite* is a JSON file that lists cases by their shapes and dtypes. A *collective* case is run by several processes,
its *ranks*, and its golden has the values of each rank. An `Executor` has imported the user's modules, and runs cases
in its own process. An `ObservedCall` holds all that one call returned or changed, each as an `ObservedValue`.
"""

from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np

from optrace.formats.golden import write_golden
from optrace.model.dtypes import DTYPES, numpy_dtype
from optrace.model.elements import Array
from optrace.model.errors import CaseError, Unsupported
from optrace.model.record import Tensor
from optrace.replay.binding.implementation import Implementation
from optrace.replay.binding.lookup import NoImplementation, find_builtin
from optrace.replay.checking.observation import ObservedCall, ObservedValue
from optrace.replay.checking.poison import has_unmistakable_poison, still_poisoned
from optrace.replay.distributed.collective import cases_by_rank, gather_ranks, split_by_rank
from optrace.replay.executor import Executor
from optrace.replay.reference import FunctionReference
from optrace.replay.workers.death import WorkerDeath
from optrace.replay.workers.pool import WorkerPool
from optrace.store.case import Case


def make_golden(pool: WorkerPool, case: Case, folder: Path) -> None:
    """Run the reference in a worker, and write the golden to `folder`.

    Raises `Unsupported` if the reference gives no usable outputs, and `CaseError` if a file is at fault.
    """
    if not case.record.outputs:
        raise Unsupported("the case declares no output_tensors")
    failure = pool.run(partial(_write_in_worker, folder), case)
    if isinstance(failure, WorkerDeath):  # The worker process crashed or hung.
        raise Unsupported(f"the reference {failure.describe()}")
    if failure is not None:
        raise failure


def _write_in_worker(folder: Path, executor: Executor, case: Case) -> Unsupported | CaseError | OSError | None:
    """Write the golden. An error is returned, because raising it in a worker would end the whole command."""
    try:
        write_golden(folder, case, _values_of_each_rank(executor, case))
    except (Unsupported, CaseError, OSError) as error:
        # A subclass of `Unsupported` may not be picklable.
        return Unsupported(str(error)) if isinstance(error, Unsupported) else error
    return None


def _values_of_each_rank(executor: Executor, case: Case) -> Iterator[dict[str, Array]]:
    """Yield each rank's inputs and outputs, by name. A case that is not collective has one rank."""
    declared_outputs, world_size = case.record.outputs, case.record.world_size
    if world_size:
        rank_cases = cases_by_rank(case)
        # The reference runs once, with a list of all ranks' tensors for each input, and returns the results of all.
        observations = split_by_rank(_observe_reference(executor, gather_ranks(rank_cases)), world_size)
    else:
        rank_cases = [case]
        observations = [_observe_reference(executor, case)]
    for rank_case, observation in zip(rank_cases, observations, strict=True):
        inputs = {name: rank_case.read_input(name) for name in case.record.tensors}
        yield inputs | _outputs_as_declared(observation, declared_outputs)


def _observe_reference(executor: Executor, case: Case) -> ObservedCall:
    """Run the reference. A framework's own op runs in float64."""
    # The stage monitor tells the parent process that the reference is running, so that a crash is blamed on it.
    reference = FunctionReference(
        _find_reference(executor, case), case, device=None, stage_monitor=executor.stage_monitor
    )
    observation = reference.run_in_double() if reference.is_builtin else reference.run()
    if observation.out_of_bounds_write:
        raise Unsupported(f"the reference {observation.out_of_bounds_write}")
    return observation


def _find_reference(executor: Executor, case: Case) -> Implementation:
    builtin = find_builtin(case.op) if executor.options.wants_builtins_in_float64 else None
    if executor.reference_finder:
        try:
            return executor.reference_finder.find(case)
        except NoImplementation:
            if builtin is None:
                raise
    if builtin is None:
        raise NoImplementation(f"--ref float64 has only built-in ops, and {case.op} is not one")
    return builtin


def _outputs_as_declared(observation: ObservedCall, declared: dict[str, Tensor]) -> dict[str, Array]:
    """Return the reference's results under the names, and in the dtypes, that the case declares for its outputs."""
    if len(observation.returned_values) != len(declared):
        raise Unsupported(
            f"the reference returned {len(observation.returned_values)} outputs; the case has {len(declared)}"
        )
    pairs = zip(declared, observation.returned_values.values(), strict=True)
    return {name: _convert_to_declared(name, output, declared[name]) for name, output in pairs}


def _convert_to_declared(name: str, output: ObservedValue, declared: Tensor) -> Array:
    """Return the values in the declared dtype. Wider floats are rounded, and any other values must fit exactly."""
    if output.array is None or output.array.shape != declared.shape:
        raise Unsupported(f"the reference returned {output} for {name}, which is {declared}")
    dtype = output.array.dtype.name
    # An output buffer is filled with a known bit pattern (poison) before the call, to show what was not written.
    if output.is_returned_argument and has_unmistakable_poison(dtype) and still_poisoned(output.array, dtype).any():
        raise Unsupported(f"the reference does not write all of {name}")
    with np.errstate(all="ignore"):
        values = output.array.astype(numpy_dtype(declared.dtype))
    if not DTYPES[declared.dtype].is_float_or_complex and not np.array_equal(values, output.array):
        raise Unsupported(f"the reference returned values for {name} that {declared.dtype} cannot hold")
    return values
