"""A shortcut for the most common pass: a kernel that returns small tensors with exactly the recorded bits.

An `ObservedCall` holds all that one call returned, changed in its inputs, or stored in its arguments. An
`ObservedValue` is one such value, with its `description` and its values (`array`). The *recording* is the call that a
case stores.

The shortcut applies only where the full comparison would pass without any note to the user.
"""

from optrace.metrics.judge import is_nonzero_number
from optrace.replay.checking.observation import ObservedCall, ObservedValue

_MOST_BYTES_COMPARED = 2**16  # Up to this size, comparing copies of the bytes is faster than any NumPy call.


def is_identical_call(actual: ObservedCall, recording: ObservedCall) -> bool:
    """Return whether the call only returned new tensors, with the recorded layouts and bits.

    False does not mean a failure. It means that the full comparison must decide.
    """
    # Output buffers need the full comparison, which checks them for unwritten elements.
    if (
        actual.changed_inputs
        or actual.has_output_buffers
        or recording.changed_inputs
        or recording.stored_in_arguments
        or not recording.returned_values
    ):
        return False
    if actual.returned_values.keys() != recording.returned_values.keys():
        return False
    return all(
        _is_identical_output(actual.returned_values[path], output) for path, output in recording.returned_values.items()
    )


def _is_identical_output(actual: ObservedValue, recorded: ObservedValue) -> bool:
    tensor, recorded_tensor = actual.description, recorded.description
    if tensor is None or recorded_tensor is None or actual.array is None or recorded.array is None:
        return False
    # The full comparison has more rules for a result in an input's memory, a Python number, a result that the case
    # gives a role (such as workspace) or its own thresholds, and a result with other strides.
    if actual.input_sharing_memory or actual.is_python_number or recorded.is_python_number:
        return False
    if recorded_tensor.role or recorded_tensor.criteria or tensor.strides != recorded_tensor.strides:
        return False
    has_same_dtype_and_shape = tensor.dtype == recorded_tensor.dtype and tensor.shape == recorded_tensor.shape
    if not has_same_dtype_and_shape or actual.array.dtype != recorded.array.dtype or actual.array.dtype.names:
        return False
    if not 0 < actual.array.nbytes <= _MOST_BYTES_COMPARED:
        return False
    # A result that ends in a zero may deserve a note, since a kernel that skips its last rows would match it too.
    return actual.array.tobytes() == recorded.array.tobytes() and is_nonzero_number(recorded.array.item(-1))
