"""A repro script's stand-ins for the random generator and the reference: both read what was saved for them.

A *repro script* shows a kernel's failure where optrace is not installed. The *reference* is the trusted function with
which the kernel is compared, and `Expectations` has its saved answers. Some answers are for slightly changed inputs: an
`InputNudge` or a `SmallChange` says which change that is. An `ObservedCall` holds all that one call returned or
changed, and an `ObservedValue` is one of those values.
"""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
from msgspec.structs import replace

from optrace.diagnose.repro.expected import Expectations, SavedGradients, SavedObservation, SavedOutput
from optrace.metrics.default.nudges import InputNudge
from optrace.model.dtypes import numpy_dtype
from optrace.model.elements import Array
from optrace.model.errors import Unsupported
from optrace.model.record import StoredValues, Tensor
from optrace.replay.checking.observation import ObservedCall, ObservedValue
from optrace.replay.gradients.observing import ObservedGradients
from optrace.replay.gradients.passes import NoBackwardPass
from optrace.replay.gradients.reference import SmallChange
from optrace.replay.gradients.request import GradientRequest
from optrace.store.case import Case
from optrace.store.value_sources import FOLDER_VALUES


@dataclass(frozen=True)
class SavedInputs:
    """Reads the values of a script's tensors. Inputs that the case lacks were generated and saved beforehand."""

    generated_inputs: dict[str, StoredValues]

    def read(self, case_path: Path, name: str, tensor: Tensor) -> Array | None:
        if not tensor.has_values:
            # The call only writes this buffer, so its values do not matter.
            if tensor.role == "out":
                # Of a large tensor, a case may store only the rows that the call touches.
                return np.zeros(tensor.cut_to_touched_rows.shape, numpy_dtype(tensor.dtype))
            tensor = replace(tensor, values=self.generated_inputs.get(name))
        # This reads the values from the case's file, or from a value file in its folder.
        return FOLDER_VALUES.read(case_path, name, tensor)


@dataclass(frozen=True)
class SavedReference:
    """A reference that runs nothing. It gives the answers that the real one gave when the script was written."""

    case: Case
    expectations: Expectations
    implementation: None = None  # A real reference has its function here.

    @property
    def is_builtin(self) -> bool:
        """Whether the real reference was a framework's own op."""
        return self.expectations.is_builtin_reference

    def run(self) -> ObservedCall:
        return self._load(self.expectations.reference_call)

    def run_in_double(self, nudge: InputNudge | None = None) -> ObservedCall:
        return self._load(self.expectations.reference_calls_in_double.get(str(nudge)))

    def _load(self, saved: SavedObservation | None) -> ObservedCall:
        if saved is None:
            raise Unsupported("the reference gave no such answer")
        inputs = self.case.record.tensors
        return ObservedCall(
            {path: _load_output(self.case, path, output) for path, output in saved.returned_values.items()},
            {
                name: _load_output(self.case, name, output, inputs[name])
                for name, output in saved.changed_inputs.items()
            },
            {path: _load_output(self.case, path, output) for path, output in saved.stored_in_arguments.items()},
        )


@dataclass(frozen=True)
class SavedGradientReference:
    """A reference for gradients that runs nothing. A `GradientRequest` says which gradients are wanted."""

    case: Case
    expectations: Expectations

    @property
    def is_builtin(self) -> bool:
        return self.expectations.is_builtin_reference

    def observe(self, request: GradientRequest) -> ObservedGradients:
        saved = self.expectations.gradients.get(gradients_key(request))
        if saved is None:
            raise Unsupported("the kernel's outputs have changed, and the script has no gradients for them")
        return self._load(saved)

    def observe_in_double(self, request: GradientRequest, change: SmallChange) -> ObservedGradients:
        saved = self.expectations.gradients.get(gradients_key_in_double(request, change))
        return self._load(saved or SavedGradients(refusal="the script has no gradients in float64"))

    def _load(self, saved: SavedGradients) -> ObservedGradients:
        if saved.refusal is not None:
            raise NoBackwardPass(saved.refusal)
        gradients = {name: _load_output(self.case, name, output) for name, output in saved.gradients.items()}
        return ObservedGradients(gradients, saved.outputs_with_graph, saved.changed)


def gradients_key(request: GradientRequest) -> str:
    """Return the key under which the answer to a request is saved."""
    # `inputs` get a gradient, and `sent_to` are those of the `outputs` from which the backward pass starts.
    outputs = [f"{name} {tensor.dtype}" for name, tensor in request.outputs.items()]
    return f"of {list(request.inputs)} through {list(request.sent_to)} among {outputs}"


def gradients_key_in_double(request: GradientRequest, change: SmallChange) -> str:
    """Return the key for the answer in double precision, after a small change of the inputs or none."""
    return f"{gradients_key(request)} in double after {change}"


def _load_output(case: Case, name: str, saved: SavedOutput, declared: Tensor | None = None) -> ObservedValue:
    array = FOLDER_VALUES.read(case.path, name, saved.description) if saved.description else None
    return ObservedValue(
        saved.description,
        array,
        saved.printed_form,
        saved.why_no_values,
        saved.is_python_number,
        declared_in_case=declared,
    )
