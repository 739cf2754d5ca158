"""Record a real run's operator calls as exact test cases, and replay them on any kernel or device.

Libraries may keep `@optrace.op` on their functions in production. So importing this package loads no third-party
package, and the names in `_LAZY_MODULES` are imported only when they are first used.
"""

from importlib import import_module
from os import environ as _environ
from typing import TYPE_CHECKING, Any

from optrace.model.errors import CaseError, OptraceError, Unsupported, UsageError
from optrace.model.op import Arg
from optrace.recording import control as _control
from optrace.recording.choosing.steps import step
from optrace.recording.control import capture, set_mode
from optrace.recording.decorator import op
from optrace.recording.wrapping.tap import tap
from optrace.replay.binding.implements import implements
from optrace.runtime.types import register_type

if TYPE_CHECKING:
    from optrace.diagnose.stress.api import stress
    from optrace.formats.load import load
    from optrace.live.api import watch
    from optrace.live.reporting.results import WatchResults
    from optrace.model.descriptor import Descriptor, Quantisation
    from optrace.replay.api import check, compare
    from optrace.replay.checking.verdict import Verdict
    from optrace.runtime.tensor_set import TensorSet
    from optrace.store.case import Case

__version__ = "0.1.0"
__all__ = [
    "Arg",
    "Case",
    "CaseError",
    "Descriptor",
    "OptraceError",
    "Quantisation",
    "TensorSet",
    "Unsupported",
    "UsageError",
    "Verdict",
    "WatchResults",
    "capture",
    "check",
    "compare",
    "implements",
    "load",
    "op",
    "register_type",
    "set_mode",
    "step",
    "stress",
    "tap",
    "watch",
]

# The module of each public name that is imported on first use.
_LAZY_MODULES = {
    "Case": "store.case",
    "Descriptor": "model.descriptor",
    "Quantisation": "model.descriptor",
    "TensorSet": "runtime.tensor_set",
    "Verdict": "replay.checking.verdict",
    "WatchResults": "live.reporting.results",
    "check": "replay.api",
    "compare": "replay.api",
    "load": "formats.load",
    "stress": "diagnose.stress.api",
    "watch": "live.api",
}

if not TYPE_CHECKING:  # A type checker that saw `__getattr__` would accept any misspelt name.

    def __getattr__(name: str) -> Any:
        if name not in _LAZY_MODULES:
            raise AttributeError(f"module 'optrace' has no attribute {name!r}")
        value = getattr(import_module(f"optrace.{_LAZY_MODULES[name]}"), name)
        globals()[name] = value
        return value


_control.start_from_environment()  # This starts recording if the environment variable `GEN_CASE` asks for it.
if _environ.get("GEN_CASE_WATCH"):  # `optrace watch` has started this process, or one of its ancestors
    import_module("optrace.live.startup").start_from_environment()
