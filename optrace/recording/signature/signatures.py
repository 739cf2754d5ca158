"""Signatures: all that a case file says about a call's inputs or outputs, except for the tensors' values.

A signature is worked out once in a process, and shared by all calls that match it. It is made from *keys* (`CacheKey`),
which are hashable forms of the arguments and of the result.

*Aliasing* says which of a call's tensors share memory. *Hints* are the `Arg` objects that declare facts about an op's
arguments, such as that the op writes one. A `Record` is the content of a case file, and a `Tensor` is the description
of a tensor in it. A case's text is a *head*, which has the inputs, followed by a *tail*, which has the outputs.
"""

from collections.abc import Callable, Hashable, Mapping
from copy import copy
from functools import cached_property, lru_cache
from itertools import starmap
from typing import Any, NamedTuple, Self, TypeAlias

from msgspec.structs import replace

from optrace.model.op import Arg, Op
from optrace.model.record import OLDEST_FORMAT_VERSION, CallOutcome, JsonNode, Record, Rows, Tensor, positional_names
from optrace.recording.signature.aliasing import AliasFinder, Aliasing
from optrace.recording.signature.caches import SignatureCache, limit_memory_of_caches
from optrace.recording.signature.naming import TensorNamer
from optrace.recording.signature.op_fields import meta_as_json, plain_defaults_as_json
from optrace.recording.signature.reader import InputCheck
from optrace.recording.signature.tensor_table import TensorTable
from optrace.recording.signature.withholding import SecretRemover
from optrace.runtime import adapters
from optrace.runtime.adapters import describe, is_tracer
from optrace.runtime.bounded_cache import BoundedCache
from optrace.runtime.flatten import ArgumentScanner, CacheKey, is_tensor_key
from optrace.runtime.key_to_json import to_node
from optrace.runtime.stored_tensors import container_arguments
from optrace.store.case_file import CaseTemplate, encode_with_placeholder, render_head, render_tail

# The name of each input that a call has changed, and its description after the call.
ChangedInputs: TypeAlias = tuple[tuple[str, Tensor], ...]

# An input up to this size is always checked for changes. PyTorch's batch norm writes small inputs without declaring it.
_ALWAYS_CHECKED_BYTES = 1 << 20


class CallKey(NamedTuple):
    """The op of a call, and the keys of its arguments."""

    op: Op
    args: tuple[CacheKey, ...]
    keyword_names: tuple[str, ...] = ()
    keyword_values: tuple[CacheKey, ...] = ()
    hints: tuple[tuple[str, Arg], ...] = ()  # only if the op computes its hints for each call
    params: tuple[tuple[str, CacheKey], ...] = ()  # named values that are recorded, but are not arguments


class Signature(TensorTable):
    """The op and the inputs of a call. The base class has `tensors`, the description of each distinct input tensor.

    `state` has the settings of each framework, such as autocast. Passwords and other credentials are left out of a
    signature. The strings inside objects may be private, so they are left out too, unless `keeps_private_strings` is
    true.
    """

    def __init__(
        self,
        key: CallKey,
        finder: AliasFinder,
        aliasing: Aliasing,
        state: dict[str, dict[str, Any]],
        keeps_private_strings: bool,
        snapshot_framework_settings: Callable[[], Hashable],
    ) -> None:
        op = self.op = key.op
        self.descriptions = finder.tensors  # one for each occurrence of a tensor among the arguments
        self.alias_finder = finder
        self.aliasing = aliasing
        # This function returns a hashable value that changes whenever the frameworks' settings in `state` change.
        self.snapshot_framework_settings = snapshot_framework_settings
        hints = dict(key.hints) if callable(op.hints) else op.hints
        # `Arg(rows=...)` names the only rows of a tensor that a call touches, such as some pages of a KV cache.
        self.has_row_hints = bool(hints) and any(hint.has_rows for hint in hints.values())
        namer = self.namer = TensorNamer(op, hints, finder.tensors, aliasing)
        names = positional_names(op.parameters, len(key.args))
        positional = list(zip(names, key.args, strict=True))
        keywords = list(zip(key.keyword_names, key.keyword_values, strict=True))
        secret_remover = self.secret_remover = SecretRemover(
            hints, keeps_private_strings, [*positional, *keywords, *key.params]
        )
        if secret_remover.has_arguments_with_text:
            positional = [(name, secret_remover.withhold(value, name)) for name, value in positional]
            keywords = [(name, secret_remover.withhold(value, name)) for name, value in keywords]
        # This turns each argument into JSON, in which a tensor appears by its name.
        args = list(starmap(namer.name_tensors_in, positional))
        kwargs = {name: namer.name_tensors_in(name, value) for name, value in keywords} if keywords else {}
        super().__init__(namer)
        self.record = Record(
            OLDEST_FORMAT_VERSION,  # the version of the file format. It is raised later if the case needs a newer one.
            op.name,
            source=op.source,
            names=op.parameters[: len(args)],
            args=args,
            kwargs=kwargs,
            params=_params_of(key, names, secret_remover),
            state=state,
            criteria=op.criteria,
            random=op.random,
            uninitialised=op.uninitialised,
            meta=meta_as_json(op),
            tensors=self.tensors,
        )
        # The text of the head, with a placeholder for each tensor's values.
        self.template = CaseTemplate(render_head(self.record, encode_with_placeholder))
        self._latest_outputs: tuple[CacheKey, OutputSignature | None] = (None, None)

    def with_rows(self, rows: Mapping[str, Rows | None]) -> Self:
        """Return a copy for one call, which says which rows the call touches in the tensors with these names."""
        signature = super().with_rows(rows)
        signature.record = replace(self.record, tensors=signature.tensors)
        signature.template = CaseTemplate(render_head(signature.record, encode_with_placeholder))
        # These cached properties were computed from the old descriptions.
        vars(signature).pop("input_checks", None)
        vars(signature).pop("copy_marked_random", None)
        return signature

    def set_meta(self, meta: dict[str, Any]) -> None:
        """Set the free-form notes of the cases that are begun from now on."""
        record = replace(self.record, meta=meta)
        template = CaseTemplate(render_head(record, encode_with_placeholder))
        # Keep the template's hash, because the limit on cases per signature (GEN_CASE_LIMIT) counts by that hash.
        template.digest = self.template.digest
        self.template = template
        self.record = record
        vars(self).pop("copy_marked_random", None)

    @cached_property
    def copy_marked_random(self) -> Self:
        """A copy of the signature, for a call that has turned out to draw random numbers."""
        signature = copy(self)
        signature.record = replace(self.record, random=True)
        signature.template = CaseTemplate(render_head(signature.record, encode_with_placeholder))
        return signature

    @cached_property
    def container_positions(self) -> dict[str, int]:
        """The position of each argument that the call could put a tensor into, such as a list or a cache, by name."""
        if self.op.is_dispatched_by_framework:
            return {}  # A framework's built-in op gets copies of the caller's lists, so it cannot change them.
        return container_arguments(self.record.named_arguments)

    @property
    def latest_outputs(self) -> "OutputSignature | None":
        """The outputs of a recent call, or None if none has returned yet."""
        _, outputs = self._latest_outputs
        return outputs

    @cached_property
    def input_checks(self) -> list[InputCheck]:
        """For each input tensor, an object that helps to find out whether a call has changed it."""
        descriptions = self.without_repeated_tensors(list(self.descriptions))
        may_change = map(self._may_change, self.tensors.values())
        return list(map(InputCheck, self.tensors, self.readers, descriptions, may_change))

    def _may_change(self, tensor: Tensor) -> bool:
        """Return whether an input must be read again after the call.

        A large input that the op declares as read-only is not read again, since a second read of a model's weights on
        every call would nearly double the cost of keeping them.
        """
        # What the op leaves in a "scratch" buffer does not matter. The role None means that no hint declares a write.
        if tensor.role == "scratch":
            return False
        is_declared_read_only = self.op.declares_writes and tensor.role is None and not self.aliasing
        return not is_declared_read_only or tensor.nbytes <= _ALWAYS_CHECKED_BYTES

    def outputs_of(self, result: Any, stored: Mapping[str, Any] | None, scanner: ArgumentScanner) -> "OutputSignature":
        """Return the signature of a call's outputs.

        Those are its `result`, and the tensors that it has `stored` in its arguments, by paths such as `cache.keys[0]`.
        `scanner` makes their keys and collects their tensors. It must have scanned the call's inputs already, since
        outputs may share memory with inputs.
        """
        key = (scanner.scan((result, *stored.values())), tuple(stored)) if stored else (scanner.scan((result,)), ())
        latest_key, outputs = self._latest_outputs
        if outputs is None or key != latest_key:  # comparing is quicker than hashing
            outputs = _outputs_by_key.get((self, key)) or self._add_outputs(key, scanner)
            self._latest_outputs = (key, outputs)
        aliasing = outputs.alias_finder.find(scanner.tensors, scanner.addresses, self.aliasing)
        if aliasing == outputs.aliasing:
            return outputs
        aliased_outputs = _outputs_by_aliasing.get((outputs, aliasing))
        if aliased_outputs is None:
            aliased_outputs = OutputSignature(self, key, outputs.alias_finder, aliasing, outputs.is_traced)
            _outputs_by_aliasing.put((outputs, aliasing), aliased_outputs)
        return aliased_outputs

    def _add_outputs(self, key: CacheKey, scanner: ArgumentScanner) -> "OutputSignature":
        """Make, cache and return the signature of outputs whose key is new."""
        input_count = len(self.descriptions)
        descriptions = [*self.descriptions, *map(describe, scanner.tensors[input_count:])]
        finder = AliasFinder(descriptions, scanner.addresses, self.alias_finder)
        is_traced = _can_trace(*{tensor.framework for tensor in descriptions}) and any(map(is_tracer, scanner.tensors))
        aliasing = finder.find(scanner.tensors, scanner.addresses, self.aliasing)
        outputs = OutputSignature(self, key, finder, aliasing, is_traced)
        if outputs.key_of_lone_new_tensor is None:  # A result that is one tensor takes too little memory to count.
            limit_memory_of_caches(key)
        return _outputs_by_key.put((self, key), outputs)


class OutputSignature(TensorTable):
    """A description of a call's outputs: its result, and the tensors that it has stored in its arguments."""

    def __init__(
        self, inputs: Signature, key: CacheKey, finder: AliasFinder, aliasing: Aliasing, is_traced: bool
    ) -> None:
        (result_key, *stored_keys), stored_paths = key
        self.alias_finder = finder
        self.aliasing = aliasing
        self.is_traced = is_traced  # whether the call built a graph, as under `jax.jit`, and computed nothing
        # A new tensor is one that shares no memory with the call's other tensors. The first field is set if the only
        # output is one new tensor. The second is set if the only output is a tuple of new tensors and Nones.
        self.key_of_lone_new_tensor: CacheKey | None = None
        self.keys_of_new_tensor_tuple: tuple[CacheKey, ...] | None = None
        if not stored_keys and not is_traced and aliasing == inputs.aliasing:
            if is_tensor_key(result_key):
                self.key_of_lone_new_tensor = result_key
            else:
                self.keys_of_new_tensor_tuple = _items_of_tensor_tuple(result_key)
        self.has_only_new_tensors = self.key_of_lone_new_tensor is not None or self.keys_of_new_tensor_tuple is not None
        namer = TensorNamer(inputs.op, inputs.namer.hints, finder.tensors, aliasing, inputs.namer)
        self._result = namer.name_tensors_in("result", inputs.secret_remover.withhold(result_key, "result"))
        self._stored = {}
        for path, stored_key in zip(stored_paths, stored_keys, strict=True):
            self._stored[path] = namer.name_tensors_in(path, stored_key)
        super().__init__(namer)
        self._templates: BoundedCache[ChangedInputs, CaseTemplate] = BoundedCache(16)

    def with_rows(self, rows: Mapping[str, Rows | None]) -> Self:
        outputs = super().with_rows(rows)
        outputs._templates = BoundedCache(16)
        return outputs

    @property
    def outcome(self) -> CallOutcome:
        """What a case says of the result and of the stored tensors, without their values."""
        return CallOutcome(self._result, self.tensors, stored=self._stored)

    def template(self, changes: ChangedInputs) -> CaseTemplate:
        """Return the text of a case's tail, with a placeholder for the values of each output and changed input."""
        template = self._templates.get(changes)
        if template is None:
            outcome = CallOutcome(self._result, self.tensors, dict(changes), self._stored)
            template = self._templates.put(changes, CaseTemplate(render_tail(outcome, encode_with_placeholder)))
        return template


# The first cache has the first `OutputSignature` that was made for each input signature and key of the outputs. The
# second has those that differ from such a first one only in their aliasing.
_outputs_by_key: SignatureCache[Hashable, OutputSignature] = SignatureCache(4096)
_outputs_by_aliasing: SignatureCache[Hashable, OutputSignature] = SignatureCache(4096)


def _items_of_tensor_tuple(key: CacheKey) -> tuple[CacheKey, ...] | None:
    """Return the keys of the items, if this is the key of a tuple that has only tensors and Nones."""
    match key:
        case ("tuple", tuple(items)) if all(item is None or is_tensor_key(item) for item in items):
            return items
    return None


def _params_of(key: CallKey, positional: tuple[str, ...], secret_remover: SecretRemover) -> dict[str, JsonNode]:
    """Return, as JSON, the defaults of the parameters that a call left out, and the values of `key.params`."""
    params = {}
    for name, node in plain_defaults_as_json(key.op).items():
        if name not in positional and name not in key.keyword_names:
            params[name] = node
    for name, param_key in key.params:
        params[name] = to_node(secret_remover.withhold(param_key, name))
    return params


@lru_cache(64)
def _can_trace(*frameworks: str | None) -> bool:
    """Return whether one of these frameworks may run a function on stand-ins for its tensors, as `jax.jit` does."""
    return any(hasattr(adapters.load(framework), "is_tracer") for framework in frameworks)
