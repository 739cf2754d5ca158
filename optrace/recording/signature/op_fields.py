"""The parts of a case file that are the same for all calls of an op: its notes, and the defaults of its parameters.

Credentials, such as passwords and API keys, are left out of both.
"""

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

# In a case's JSON, a tag says what kind of value an object stands for, as in `{"tensor": "x"}`. These tags mark the
# values that are not plain data.
_TAGS_OF_NON_DATA = {"tensor", "unknown", "omitted", "name", "object", "enum", "namedtuple"}


@lru_cache(4096)
def meta_as_json(op: Op) -> dict[str, Any]:
    """Return `op.meta`, the user's free-form notes on the op, as JSON without credentials."""
    notes: dict[str, Any] = without_credentials(msgspec.to_builtins(dict(op.meta), enc_hook=str))
    return notes


@lru_cache(4096)
def plain_defaults_as_json(op: Op) -> dict[str, JsonNode]:
    """Return, as JSON, those of the op's default arguments that are plain data and have no credentials.

    The other defaults are not recorded. At replay, the kernel uses its own defaults for those parameters.
    """
    defaults = {}
    # The scan turns each default into a hashable form, its key, and `to_node` turns a key into JSON.
    keys = list(zip(op.defaults, ArgumentScanner().scan(op.defaults.values()), strict=True))
    # Hints that are computed from a call's arguments cannot be used, since there is no call here.
    fixed_hints = {} if callable(op.hints) else op.hints
    secret_remover = SecretRemover(fixed_hints, keeps_private_strings=True, arguments=keys)
    for name, key in keys:
        node = to_node(secret_remover.withhold(key, name))
        if not any(tag_of(leaf) in _TAGS_OF_NON_DATA for _, leaf in leaf_nodes(node)):
            defaults[name] = node
    return defaults
