"""Reading the weights of layers whose calls nest, without hashing each weight again at every level.

A weight is an input of its *owner*, which is the layer that has it as an attribute, and of all layers around that one.
It is hashed before the outermost of these calls, and before the owner's. After the owner's call it is hashed again,
unless the owner is one of the framework's own layers. The calls in between use what those have read.

A framework counts the writes to a tensor, but misses some, such as those through PyTorch's `.data`. So the count is
only a further check. `Values` has a tensor's hash and the name of its value file.
"""

from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, cast

from optrace.model.protocols import LayerRunning
from optrace.model.record import Tensor, Values
from optrace.recording.signature.reader import TensorReader
from optrace.runtime import adapters, stack
from optrace.runtime.layers import LayerOp
from optrace.store.values import SMALL_BYTES, Encoding, ValueFiles


@dataclass
class _WeightReading:
    """What was read from one weight."""

    weight: Any  # kept alive, because its id is the reading's key
    state: tuple[Any, ...]  # the weight's layout, address and count of writes, and the encoding
    values: Values
    files: ValueFiles  # the content of the value file, if there is one
    is_after_call: bool


# The entry on the stack of running ops for the outermost recorded layer, and the readings inside that call.
_readings: ContextVar[tuple[Any, dict[int, _WeightReading]]] = ContextVar("optrace.weight_readings")


def is_large_weight(tensor: Tensor) -> bool:
    return "parameter" in tensor.traits and tensor.nbytes > SMALL_BYTES and not tensor.unsupported


class WeightReader(TensorReader):
    """Reads one weight among a layer's inputs, either before the layer's call or after it."""

    __slots__ = ("_adapter", "_has_exact_count", "_is_after_call", "_is_owner")

    def __init__(self, op: LayerOp, name: str, tensor: Tensor, is_after_call: bool) -> None:
        """`name` is the weight's path among the arguments, such as `self.up_proj.weight`."""
        super().__init__(tensor)
        self._adapter = adapters.load(tensor.framework)
        self._is_after_call = is_after_call
        self._is_owner = name.count(".") < 2
        self._has_exact_count = self._is_owner and op.counts_its_writes

    def read(self, live_tensor: Any, encoding: Encoding, files: ValueFiles) -> Values:
        outermost = _outermost_recorded_layer()
        readings = _readings_inside(outermost)
        write_count = cast("LayerRunning", self._adapter).write_count(live_tensor)
        state = (self._adapter.locate(live_tensor), write_count, encoding)
        reading = readings.get(id(live_tensor))
        if reading is None or reading.state != state or not self._can_reuse(reading):
            new_files: ValueFiles = {}
            values = super().read(live_tensor, encoding, new_files)
            reading = readings[id(live_tensor)] = _WeightReading(live_tensor, state, values, new_files, False)
        reading.is_after_call = self._is_after_call
        if self._is_after_call and outermost is stack.running_frame():
            del readings[id(live_tensor)]
        files.update(reading.files)
        return reading.values

    def _can_reuse(self, reading: _WeightReading) -> bool:
        """Return whether an earlier reading is recent enough: an outer call's before, and an inner call's after."""
        if self._is_after_call:
            return self._has_exact_count if self._is_owner else reading.is_after_call
        return not self._is_owner and not reading.is_after_call


def _outermost_recorded_layer() -> Any:
    """Return the stack's entry for the outermost layer that is being recorded. It may be the current call."""
    outermost = frame = stack.running_frame()
    while frame is not None:
        if frame.call is not None and isinstance(frame.op, LayerOp):
            outermost = frame
        frame = frame.parent
    return outermost


def _readings_inside(outermost: Any) -> dict[int, _WeightReading]:
    """Return the readings that were made inside this call, by the ids of their weights."""
    frame, readings = _readings.get((None, {}))
    if frame is not outermost or frame is None:
        readings = {}
        _readings.set((outermost, readings))
    return readings
