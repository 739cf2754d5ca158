"""The results of PyTorch's built-in ops that may differ between devices, although each device is right.

A forward op saves values for its backward op, such as the means of a normalisation. Devices differ in which of these
they save, and in their dtypes. A `Record` describes one recorded call. This module does not import PyTorch.
"""

from optrace.model.protocols import Record, ResultFreedom

_BATCH_NORMS = ("native_batch_norm", "_native_batch_norm_legit", "_batch_norm_with_update", "cudnn_batch_norm")
# These batch norms never train, so they compute no statistics.
_FROZEN_BATCH_NORMS = ("_native_batch_norm_legit_no_training", "_batch_norm_no_update")
_MAX_MODE = 2  # the `mode` of an embedding bag that takes maxima

# For each op, the positions of the results that some devices leave empty or fill in a way of their own.
_UNUSED_RESULTS = {
    "log_sigmoid_forward": [1],
    "_embedding_bag_forward_only": [1, 2, 3],
    "cudnn_batch_norm": [3],
    "_batch_norm_with_update": [3],
    "_batch_norm_no_update": [3],
    "_scaled_dot_product_flash_attention": range(2, 9),
    "_scaled_dot_product_efficient_attention": range(1, 4),
    "_scaled_dot_product_cudnn_attention": range(1, 9),
    "_scaled_dot_product_fused_attention_overrideable": range(1, 9),
}


def device_dependent_results(record: Record) -> dict[int, ResultFreedom]:
    """Return the *freedom* of each result that depends on the device: how it may differ. The key is its position.

    An "unused" result may be anything. A result with the freedom "precision" may be float32 on one device, and have the
    narrower dtype of the inputs on another.
    """
    name = record.op.split(".")[1]
    arguments = record.params | dict(record.named_arguments)  # `params` has the defaults that the call did not pass.
    freedoms: dict[int, ResultFreedom] = dict.fromkeys(_UNUSED_RESULTS.get(name, ()), "unused")
    if name in _FROZEN_BATCH_NORMS or (name in _BATCH_NORMS and arguments.get("training") is False):
        freedoms |= {1: "unused", 2: "unused"}  # These two are the saved mean and inverse standard deviation.
    elif name in _BATCH_NORMS or name == "native_layer_norm":
        freedoms |= {1: "precision", 2: "precision"}
    elif name == "_embedding_bag":
        freedoms |= dict.fromkeys([1, 2] if arguments.get("mode") == _MAX_MODE else [1, 2, 3], "unused")
    return freedoms


def unused_arguments(record: Record) -> tuple[str, ...]:
    """Return the arguments through which a backward op gets the forward op's results that are marked as unused."""
    name = record.op.split(".")[1]
    if name == "log_sigmoid_backward":
        return ("buffer",)
    if name.startswith("_embedding_bag") and name.endswith("backward"):
        return ("offset2bag", "bag_size", "maximum_indices")
    if name == "native_batch_norm_backward" and dict(record.named_arguments).get("train") is False:
        return ("save_mean", "save_invstd")
    return ()
