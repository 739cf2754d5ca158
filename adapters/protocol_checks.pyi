"""Makes mypy check each adapter module against each protocol that it implements. Python never imports this stub.

A new adapter module, or a new optional part of one, needs a line here.
"""

from optrace.model import protocols

from . import jax, jax_workers, numpy
from .torch import builtins, collectives, launcher, tensors
from .torch import hook as torch_hook
from .triton import hook as triton_hook
from .triton import kernels

numpy_adapter: protocols.Adapter = numpy
numpy_in_place_writing: protocols.InPlaceWriting = numpy
numpy_allocations: protocols.Allocations = numpy
numpy_copyable: protocols.Copyable = numpy
numpy_plain_values: protocols.PlainValues = numpy

jax_adapter: protocols.Adapter = jax
jax_row_reading: protocols.RowReading = jax
jax_stateful: protocols.Stateful = jax
jax_tracing: protocols.Tracing = jax
jax_plain_values: protocols.PlainValues = jax
jax_traced_calls: protocols.TracedCalls = jax
jax_compiler: protocols.Compiler = jax
jax_reduced_precision: protocols.ReducedPrecision = jax
jax_worker_setup: protocols.WorkerSetup = jax_workers

torch_adapter: protocols.Adapter = tensors
torch_lender: protocols.Lender = tensors
torch_row_reading: protocols.RowReading = tensors
torch_row_writing: protocols.RowWriting = tensors
torch_allocations: protocols.Allocations = tensors
torch_accelerated: protocols.Accelerated = tensors
torch_differentiable: protocols.Differentiable = tensors
torch_in_place_writing: protocols.InPlaceWriting = tensors
torch_stream_waiting: protocols.StreamWaiting = tensors
torch_memory_ownership: protocols.MemoryOwnership = tensors
torch_helper_threads: protocols.HelperThreads = tensors
torch_stateful: protocols.Stateful = tensors
torch_reduced_precision: protocols.ReducedPrecision = tensors
torch_plain_values: protocols.PlainValues = tensors
torch_layer_running: protocols.LayerRunning = tensors
torch_graph_compiling: protocols.GraphCompiling = tensors
torch_compiler: protocols.Compiler = tensors
torch_copyable: protocols.Copyable = tensors
torch_device_watching: protocols.DeviceWatching = tensors
torch_concealing: protocols.Concealing = tensors
torch_builtins: protocols.Builtins = builtins
torch_coarse_sums: protocols.CoarseSums = builtins
torch_collective_names: protocols.CollectiveNames = builtins
torch_portable_ops: protocols.PortableOps = builtins
torch_op_semantics: protocols.OpSemantics = builtins
torch_collectives: protocols.Collectives = collectives
torch_launcher: protocols.Launcher = launcher
torch_dispatch_hook: protocols.Hook = torch_hook
torch_step_reporting: protocols.StepReporting = torch_hook
torch_module_hook: protocols.Hook = torch_hook.modules

triton_launch_hook: protocols.Hook = triton_hook
triton_kernels: protocols.Kernels = kernels
triton_language: protocols.KernelLanguage = kernels
triton_precision: protocols.LaunchPrecision = kernels
