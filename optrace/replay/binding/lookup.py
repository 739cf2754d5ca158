"""Finding the function that implements an op.

A *claim* is one use of the decorator `@optrace.implements`, which says that a function implements certain ops. In each
of the user's modules, the search is for a claim, then for a function that `@optrace.op` gave the op's name, then for a
function of that name, then for a layer's class of that name, and last for a custom op of a framework.

A `Record` is the content of a case, and its `source` is the recorded function, as `module:function`. An
`Implementation` wraps a function that was found. A module's *scope* is its own `sys.path` and packages. A *layer* is a
part of a model, such as an `nn.Module`, and its class's `forward` implements it.

`MistypedName` is raised for a name that looks like a typing mistake, and `Unsupported` declines a case. A case file may
come from a stranger, so a case may not run just any function, such as one that writes files.
"""

import os
import sys
from collections.abc import Hashable, Iterator, Sequence
from functools import lru_cache
from itertools import combinations
from types import ModuleType
from typing import Any, Protocol

from optrace.model.errors import Unsupported, did_you_mean
from optrace.model.record import Record
from optrace.replay.binding.implementation import Implementation, MistypedName
from optrace.replay.binding.implements import Claim, claims
from optrace.replay.binding.import_scope import ImportScope
from optrace.replay.binding.layers import defines_layer_among, forward_if_layer_class, recorded_layer_of
from optrace.replay.binding.modules import import_user_module
from optrace.replay.monitor import StageMonitor
from optrace.runtime import adapters
from optrace.runtime.layers import is_tap
from optrace.runtime.names import find_allowed_in_module, follow_path, is_from_standard_library, qualified_name
from optrace.store.case import Case
from optrace.store.files import safe_name


class NoImplementation(Unsupported):
    """The error for an op that no module implements, or that none implements for this dtype."""


class ImplementationFinder(Protocol):
    """A place in which to look for the kernel, or for the reference, of a case."""

    def find(self, case: Case) -> Implementation:
        """Return the implementation of the case's op. Raises `NoImplementation` if there is none."""


class UserModules:
    """The modules that were given as `--impl`, or as `--ref`. The first module that has an op is used.

    `stage_monitor` is told that they are being imported, so that a crash or a hang there is not blamed on a case.
    """

    def __init__(self, names: Sequence[str | ModuleType], stage_monitor: StageMonitor) -> None:
        self._user_modules = [import_user_module(name, stage_monitor) for name in names]
        self._modules = [user_module.module for user_module in self._user_modules]
        self._cache: dict[Hashable, Implementation] = {}

    def find(self, case: Case) -> Implementation:
        _check_has_something_to_run(case.record)
        key = _search_key(case.record)
        if key not in self._cache:
            self._cache[key] = self._search(case, _input_dtypes(case.record))
        return self._cache[key]

    def found_earlier(self, record: Record) -> Implementation | None:
        """Return what `find` has given for a case like this one, or None if it would have to search."""
        return self._cache.get(_search_key(record))

    def _search(self, case: Case, dtypes: tuple[str, ...]) -> Implementation:
        dtypes_of_other_claims: set[str] = set()
        for module, scope in self._user_modules:
            scope.enter()
            module_claims = _claims_on(case.op, module)
            _check_for_duplicate_claims(case.op, module_claims)
            for claim in module_claims:
                if claim.covers_dtypes(dtypes):
                    return Implementation(
                        forward_if_layer_class(case.record, claim.function), [module, *self._modules], claim, scope
                    )
                dtypes_of_other_claims.update(claim.dtypes or ())
            if not module_claims and (implementation := self._find_without_claim(case, module, scope)):
                return implementation
        if dtypes_of_other_claims:
            listed = ", ".join(sorted(dtypes_of_other_claims))
            raise NoImplementation(f"{case.op} is implemented for {listed}, not for {dtypes[0]}")
        if implementation := self._find_layer_used_by_model(case):
            return implementation
        raise NoImplementation(self._explain_absence(case))

    def _find_without_claim(self, case: Case, module: ModuleType, scope: ImportScope) -> Implementation | None:
        function = _find_unclaimed(case.record, module)
        if function is None:
            self._check_for_only_imported_function(case, module)
            return None
        implementation = Implementation(function, [module, *self._modules], import_scope=scope)
        # Replaying the very function that was recorded proves nothing. The user may have meant to claim the op.
        if implementation.is_recorded_function_of(case.record):
            self._check_for_mistyped_claims(case)
            _check_for_claims_in_other_modules(case.op, module)
        return implementation

    def _find_layer_used_by_model(self, case: Case) -> Implementation | None:
        """Return the implementation of a layer that a model's file uses and does not define, such as `torch.nn.Linear`.

        A model's file is a module that defines one of the recorded layers, and has no claims.
        """
        layer = recorded_layer_of(case.record)
        if layer is None:
            return None
        recorded_ops = _ops_recorded_with(case)
        for module, scope in self._user_modules:
            if not _claims_of(module) and defines_layer_among(module, recorded_ops):
                scope.enter()
                modules = [module, *self._modules]
                if forward := layer.find_forward_in_used_classes(modules):
                    self._check_for_mistyped_claims(case)
                    return Implementation(forward, modules, import_scope=scope)
        return None

    def _check_for_only_imported_function(self, case: Case, module: ModuleType) -> None:
        """Raise `MistypedName` if the module only imports a function of the op's name. A case may not run that."""
        for name in _function_names(case.record, module):
            function = _unwrap_method(follow_path(module, name))  # whatever the module has under this dotted name
            if _is_runnable(function) and not is_from_standard_library(function):
                self._check_for_mistyped_claims(case)
                raise MistypedName(
                    f"{module.__name__} only imports {name}, so a case may not run it; to allow that, list "
                    f"{name.partition('.')[0]!r} in its __all__, or claim the op with @optrace.implements"
                )

    def _explain_absence(self, case: Case) -> str:
        """Return the message for an op that no module implements. It suggests a similar name, if there is one."""
        layer = recorded_layer_of(case.record)
        for module in self._modules:
            if layer and layer.is_only_imported_by(module):
                return f"{module.__name__} only imports {case.op}; to let a case run it, list it in its __all__"
        names = [name for module in self._modules for name, value in vars(module).items() if callable(value)]
        names += [entry.name for module in self._modules for claim in _claims_of(module) for entry in claim.ops.entries]
        return f"{case.op} is not implemented{did_you_mean(case.op, names)}"

    def _check_for_mistyped_claims(self, case: Case) -> None:
        """Raise `MistypedName` if a claim names none of the ops that were recorded together with this case.

        Such a claim may be misspelt. The recorded function would then run in place of the user's kernel, and pass.
        """
        all_claims = [claim for module in self._modules for claim in _claims_of(module)]
        if not all_claims:
            return
        ops = _ops_recorded_with(case)
        for claim in all_claims:
            # Each entry is an op's name or a pattern. One with the sign `-` leaves ops out.
            entries = [entry for entry in claim.ops.entries if entry.sign != "-"]
            for entry in entries:
                if safe_name(entry.name) not in ops and not any(map(entry.matches, ops)):
                    raise MistypedName(
                        f"the claim on {entry.name!r} matches no case{did_you_mean(entry.name, ops)}, and "
                        f"{case.op} would run as it was recorded, and not on your kernel; "
                        f"correct the claim, or also claim {case.op!r}"
                    )


def _search_key(record: Record) -> Hashable:
    """Return the cache key for a case: everything that the search for its implementation depends on."""
    layer = recorded_layer_of(record)
    return record.op, layer.class_name if layer else record.source, record.random, _input_dtypes(record)


def _check_has_something_to_run(record: Record) -> None:
    """Raise `NoImplementation` for the case of a *tap*: a call of `optrace.tap`, which only records a value.

    It raises even if a function has the tap's name, or a claim's pattern matches that name.
    """
    if is_tap(record):
        raise NoImplementation(f"{record.op} only records a value, so there is nothing to run")


def _check_for_duplicate_claims(op: str, op_claims: list[Claim]) -> None:
    """Raise `MistypedName` if two functions claim the op by name for the same dtypes, as only one can be judged."""
    # `by_exact_name` is false if only a wildcard pattern of the claim matches the op.
    claims_by_exact_name = [claim for claim in op_claims if claim.ops.choose(op).by_exact_name]
    for first, second in combinations(claims_by_exact_name, 2):
        is_same_claim = first.dtypes == second.dtypes and first.ops.entries == second.ops.entries
        if is_same_claim and first.function is not second.function:
            names = " and ".join(qualified_name(claim.function) for claim in (first, second))
            raise MistypedName(f"{names} both claim {op}; remove one claim, or give each its own dtypes")


def _check_for_claims_in_other_modules(op: str, module: ModuleType) -> None:
    """Raise `MistypedName` if the op is claimed in a module that this one imports with a plain `import module`.

    Such a claim is not used, so the recorded function would run in place of the user's kernel, and pass.
    """
    for imported in list(vars(module).values()):
        if isinstance(imported, ModuleType) and _claims_on(op, imported):
            raise MistypedName(
                f"{op} is claimed in {imported.__name__}, so it would run as it was recorded, and not on your kernel; "
                f"pass that module too, or import the kernel by name in {module.__name__}"
            )


def _ops_recorded_with(case: Case) -> set[str]:
    """Return the names of all the ops that were recorded together with the case, including its own op.

    An op's cases lie in one folder, whose name is the op's name, changed by `safe_name` into a valid file name. The
    folders of the other ops lie beside it.
    """
    op_folder = case.path.absolute().parent
    if op_folder.name != safe_name(case.op):
        return {case.op}
    return {case.op, *os.listdir(op_folder.parent)}


class OneFunctionForAllOps:
    """One function that is taken to implement every op. This is what `optrace.check` is given."""

    def __init__(self, function: Any) -> None:
        self._function = function

    def find(self, case: Case) -> Implementation:
        _check_has_something_to_run(case.record)
        dtypes = _input_dtypes(case.record)
        claims_of_function = [claim for claim in claims if claim.function is self._function]
        if claims_of_function and not any(claim.covers_dtypes(dtypes) for claim in claims_of_function):
            raise NoImplementation(f"{case.op} is not implemented for {dtypes[0]}")
        function = forward_if_layer_class(case.record, self._function)
        first_claim = claims_of_function[0] if claims_of_function else None
        return Implementation(function, self._modules_with_classes(), first_claim)

    def _modules_with_classes(self) -> list[ModuleType]:
        """Return the modules in which the classes of a case's arguments are looked for.

        That is the function's module, unless it is the standard library's, whose classes a case may not name.
        """
        module = sys.modules.get(getattr(self._function, "__module__", None) or "")
        if module is None or module.__name__.partition(".")[0] in sys.stdlib_module_names:
            return []
        return [module]


@lru_cache(4096)
def find_builtin(op: str) -> Implementation | None:
    """Return a framework's own op, such as ATen's, or None. Raises `Unsupported` if a case may not run it."""
    builtins = adapters.builtins_of(op)
    return Implementation(builtins.function(op), is_builtin=True) if builtins else None


def find_builtin_on(device: str | None, record: Record) -> Implementation | None:
    """Return a framework's own op, fitted to this device, or None.

    Fitting may mean that other ops compute the result. The implementation's `note_on_pass` then says so. Raises
    `Unsupported` if a case may not run the op, or if the device lacks it.
    """
    _check_has_something_to_run(record)
    if layer := recorded_layer_of(record):
        forward = layer.find_forward_in_framework()
        return Implementation(forward, is_builtin=True) if forward else None
    portable_ops = adapters.portable_ops(record.op)  # the adapter that knows how the op differs between devices
    if portable_ops is None:
        return find_builtin(record.op)
    function, note = portable_ops.port(record, device)
    return Implementation(function, is_builtin=True, note_on_pass=note)


def _input_dtypes(record: Record) -> tuple[str, ...]:
    """Return each dtype once, in the order of the inputs."""
    return tuple(dict.fromkeys(tensor.dtype for tensor in record.tensors.values()))


def _claims_of(module: ModuleType) -> list[Claim]:
    """Return the claims that the module made, and those on functions that it imported."""
    member_ids = {id(value) for value in vars(module).values()}
    return [claim for claim in claims if claim.module_globals is vars(module) or id(claim.function) in member_ids]


def _claims_on(op: str, module: ModuleType) -> list[Claim]:
    """Return the module's claims on the op, best first.

    A claim by name comes before one by a pattern. After that, one that lists dtypes comes before one that does not.
    """
    matching = (claim for claim in _claims_of(module) if op in claim.ops)
    return sorted(matching, key=lambda claim: (not claim.ops.choose(op).by_exact_name, claim.dtypes is None))


def _find_unclaimed(record: Record, module: ModuleType) -> Any:
    """Return the module's function for an op that has no claim, or None."""
    for find in (_find_decorated, _find_by_function_name, _find_layer_class, _find_custom_op):
        function = find(record, module)
        if function is not None:
            return function
    return None


def _find_decorated(record: Record, module: ModuleType) -> Any:
    """Return the module's function that `@optrace.op` gave the op's name, or None."""
    for function in _functions_and_methods(module):
        op = getattr(function, "__optrace_op__", None)
        if getattr(op, "name", None) == record.op:
            return function
    return None


def _functions_and_methods(module: ModuleType) -> Iterator[Any]:
    for value in list(vars(module).values()):
        if isinstance(value, type):
            yield from map(_unwrap_method, vars(value).values())
        elif _is_runnable(value):
            yield value


def _find_by_function_name(record: Record, module: ModuleType) -> Any:
    """Return the module's function that is named like the op, or None.

    `find_allowed_in_module` does not find a function that the module merely imports from a library.
    """
    for name in _function_names(record, module):
        function = _unwrap_method(find_allowed_in_module(module, name))
        if _is_runnable(function):
            return function
    return None


def _function_names(record: Record, module: ModuleType) -> list[str]:
    """Return the names to look for: the op's name, and its end, such as `convolve` for `scipy.signal.convolve`."""
    names = [record.op, record.op.removeprefix(f"{module.__name__}.")]
    recorded_function = record.source.partition(":")[2]
    if f".{recorded_function}." in f"{record.op}.":
        names.append(recorded_function)
    return names


def _find_layer_class(record: Record, module: ModuleType) -> Any:
    """Return the `forward` of the module's class if the case is of a layer with that name, or else None."""
    layer = recorded_layer_of(record)
    return layer.find_forward_in(module) if layer else None


def _find_custom_op(record: Record, module: ModuleType) -> Any:
    """Return the framework's custom op of this name if the module registers or exports it, or else None."""
    for framework in adapters.imported_frameworks("builtins"):
        function = adapters.builtin_ops(framework).defined_by(record.op, module)
        if function is not None:
            return function
    return None


def _is_runnable(value: Any) -> bool:
    """Return whether the value is a function, or a kernel such as Triton's that an adapter can launch."""
    is_function = callable(value) and not isinstance(value, type)
    return is_function or adapters.kernel_adapter_for(value) is not None


def _unwrap_method(member: Any) -> Any:
    return member.__func__ if isinstance(member, classmethod | staticmethod) else member
