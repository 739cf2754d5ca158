"""The protocols that an adapter implements, and the types that their methods use. This package is their public home.

An adapter teaches optrace one framework. It is any object, usually a module, behind an entry point of the group
`optrace.adapters`. The entry point of the `Adapter` itself is named after the framework's top-level module, such as
`torch`. `Hook`, `Builtins`, `Kernels`, `WorkerSetup`, `Launcher` and `Collectives` have entry points of their own, such
as `torch.hook`, and load only when they are needed. Most other protocols are optional methods that one of those objects
may add. optrace itself provides the `Recorder` and the `StepListener`.

A `Record` describes one recorded call, a `Tensor` is the description of a framework's tensor, and an `Array` is a NumPy
array. docs/adapters.md explains how to ship an adapter, and `optrace.adapter_api` has helper functions.
"""

from optrace.model.elements import Array
from optrace.model.op import Op
from optrace.model.protocols.builtins import (
    Builtins,
    CollectiveNames,
    OpSemantics,
    PortableOps,
    PortedOp,
    ResultFreedom,
)
from optrace.model.protocols.compiled import GraphCalls, GraphCompiling, GraphReceiver, TracedCalls
from optrace.model.protocols.hooks import Hook, Recorder, StepListener, StepReporting
from optrace.model.protocols.kernels import KernelLanguage, Kernels, LaunchPrecision
from optrace.model.protocols.processes import Collectives, Launcher, Seat, Store, WorkerSetup
from optrace.model.protocols.reducing import ArrayMath, DeviceReducing
from optrace.model.protocols.rows import RowReading, RowWriting
from optrace.model.protocols.tensors import (
    Accelerated,
    Adapter,
    Allocations,
    Autocasting,
    Compiler,
    DescriptionKey,
    Differentiable,
    Function,
    HelperThreads,
    InPlaceWriting,
    LayerRunning,
    Lender,
    MemoryOwnership,
    PlainValues,
    ReducedPrecision,
    Stateful,
    StreamWaiting,
    Tracing,
    Widening,
)
from optrace.model.protocols.watching import (
    CoarseSums,
    Concealing,
    Copyable,
    DeviceWatching,
    NonFiniteFigures,
    RelativeErrors,
)
from optrace.model.record import Record, Sharding, Tensor
from optrace.model.scope.modules import BACKWARD_MARK

__all__ = [
    "BACKWARD_MARK",
    "Accelerated",
    "Adapter",
    "Allocations",
    "Array",
    "ArrayMath",
    "Autocasting",
    "Builtins",
    "CoarseSums",
    "CollectiveNames",
    "Collectives",
    "Compiler",
    "Concealing",
    "Copyable",
    "DescriptionKey",
    "DeviceReducing",
    "DeviceWatching",
    "Differentiable",
    "Function",
    "GraphCalls",
    "GraphCompiling",
    "GraphReceiver",
    "HelperThreads",
    "Hook",
    "InPlaceWriting",
    "KernelLanguage",
    "Kernels",
    "LaunchPrecision",
    "Launcher",
    "LayerRunning",
    "Lender",
    "MemoryOwnership",
    "NonFiniteFigures",
    "Op",
    "OpSemantics",
    "PlainValues",
    "PortableOps",
    "PortedOp",
    "Record",
    "Recorder",
    "ReducedPrecision",
    "RelativeErrors",
    "ResultFreedom",
    "RowReading",
    "RowWriting",
    "Seat",
    "Sharding",
    "Stateful",
    "StepListener",
    "StepReporting",
    "Store",
    "StreamWaiting",
    "Tensor",
    "TracedCalls",
    "Tracing",
    "Widening",
    "WorkerSetup",
]
