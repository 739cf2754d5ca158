"""A repro script's stand-ins for the random generator and the reference: both read what was saved for them.

A *repro script* shows a kernel's failure where optrace is not installed. An `Observation` holds all that one call
returned or changed. A *nudge* is a slight change of the inputs; each has its own saved answer.
"""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
from msgspec.structs import replace

from optrace.diagnose.repro.expected import Expectations, SavedObservation, SavedOutput
from optrace.metrics.default.nudges import Nudge
from optrace.model.dtypes import numpy_dtype
from optrace.model.elements import Array
from optrace.model.errors import Unsupported
from optrace.model.record import Tensor, Values
from optrace.replay.checking.observation import Observation, Output
from optrace.store.case import Case
from optrace.store.value_sources import FOLDER_VALUES


@dataclass(frozen=True)
class SavedInputs:
    """The source of the values of a script's case. Inputs that the case lacks were generated and saved beforehand."""

    generated_inputs: dict[str, Values]

    def read(self, case_path: Path, name: str, tensor: Tensor) -> Array | None:
        if not tensor.has_values:
            if tensor.role == "out":
                return np.zeros(tensor.shape, numpy_dtype(tensor.dtype))
            tensor = replace(tensor, values=self.generated_inputs.get(name))
        return FOLDER_VALUES.read(case_path, name, tensor)


@dataclass(frozen=True)
class SavedReference:
    """A reference that runs nothing. It gives the answers that the real one gave when the script was written."""

    case: Case
    expectations: Expectations
    implementation: None = None

    @property
    def is_builtin(self) -> bool:
        return self.expectations.is_builtin_reference

    def observe(self) -> Observation:
        return self._load(self.expectations.observation)

    def observe_in_double(self, nudge: Nudge | None) -> Observation:
        return self._load(self.expectations.observations_in_double.get(str(nudge)))

    def _load(self, saved: SavedObservation | None) -> Observation:
        if saved is None:
            raise Unsupported("the reference gave no such answer")
        inputs = self.case.record.tensors
        return Observation(
            {path: self._load_output(path, output) for path, output in saved.result.items()},
            {name: self._load_output(name, output, inputs[name]) for name, output in saved.changed.items()},
            {path: self._load_output(path, output) for path, output in saved.stored.items()},
        )

    def _load_output(self, name: str, saved: SavedOutput, declared: Tensor | None = None) -> Output:
        array = FOLDER_VALUES.read(self.case.path, name, saved.tensor) if saved.tensor else None
        return Output(saved.tensor, array, saved.text, saved.why_missing, saved.is_python_number, declared=declared)
