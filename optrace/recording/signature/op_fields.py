"""What all the cases of one op say about it, as JSON: its notes, and the defaults of its parameters."""

from functools import lru_cache
from typing import Any

import msgspec

from optrace.model.nodes import leaf_nodes, tag_of
from optrace.model.op import Op
from optrace.model.record import JsonNode
from optrace.recording.signature.credentials import without_credentials
from optrace.recording.signature.withholding import SecretRemover
from optrace.runtime.flatten import ArgumentScanner
from optrace.runtime.key_to_json import to_node

# The tags that a case's JSON gives to values which are not plain data, as in `{"tensor": "x"}`.
_TAGS_OF_NON_DATA = {"tensor", "unknown", "omitted", "name", "object", "enum", "namedtuple"}


@lru_cache(4096)
def meta_as_json(op: Op) -> dict[str, Any]:
    """Return the op's notes as JSON, without credentials."""
    notes: dict[str, Any] = without_credentials(msgspec.to_builtins(dict(op.meta), enc_hook=str))
    return notes


@lru_cache(4096)
def plain_defaults_as_json(op: Op) -> dict[str, JsonNode]:
    """Return the op's defaults that are plain data and no credentials. For the rest, a kernel uses its own."""
    defaults = {}
    keys = list(zip(op.defaults, ArgumentScanner().scan(op.defaults.values()), strict=True))
    secret_remover = SecretRemover({} if callable(op.hints) else op.hints, True, keys)
    for name, key in keys:
        node = to_node(secret_remover.withhold(key, name))
        if not any(tag_of(leaf) in _TAGS_OF_NON_DATA for _, leaf in leaf_nodes(node)):
            defaults[name] = node
    return defaults
