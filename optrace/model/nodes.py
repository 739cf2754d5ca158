"""Reading and printing nodes, which are the JSON form of a call's arguments and results.

`null`, booleans, numbers, strings and lists stand for themselves. Any other value is an object with a tag, which is
a key that says what kind of value it is: `{"tensor": "x"}` or `{"tuple": [1, 2]}`. A path, such as `x[0].weight`,
says where a node lies in an argument. Each part of a path is a step.
"""

from collections.abc import Iterator
from typing import Any

from optrace.model.errors import UsageError
from optrace.model.record import JsonNode

MAX_DEPTH = 100  # how deeply containers may be nested

SEQUENCE_TAGS = ("tuple", "set", "frozenset", "slice", "range")
DICT_TAGS = ("dict", "ordered_dict")

# A node such as `{"omitted": "float"}` stands for a value that was not saved, and names its type. If a string was left
# out for privacy, the node has one of these texts in place of the type's name.
WITHHELD_CREDENTIAL = "withheld credential"
WITHHELD_TEXT = "withheld text"

# For each tag: the keys that a node with this tag has, and the type of each key's value.
_FIELDS_BY_TAG: dict[str, dict[str, Any]] = {
    **{tag: {tag: list} for tag in SEQUENCE_TAGS},
    **{tag: {tag: dict | list} for tag in DICT_TAGS},
    **{tag: {tag: str} for tag in ("tensor", "float", "int", "bytes", "text", "name")},
    **{tag: {tag: str} for tag in ("context", "unknown", "omitted")},
    "complex": {"complex": list},
    "ellipsis": {"ellipsis": object},
    "enum": {"enum": str, "member": str | int},
    "object": {"object": str, "fields": dict},
    "namedtuple": {"namedtuple": str, "fields": dict},
    "type": {"type": str, "value": object},
}


def tag_of(node: JsonNode) -> str | None:
    """Return the node's tag, or None if the node stands for itself. Raises `UsageError` if it is malformed."""
    if not isinstance(node, dict):
        return None
    if len(node) == 1 and type(node.get("tensor")) is str:  # a shortcut for the most common tag
        return "tensor"
    for tag in node:
        if tag in _FIELDS_BY_TAG and _has_fields(node, _FIELDS_BY_TAG[tag]):
            return str(tag)
    raise UsageError(
        f"an object with the keys {list(node)[:5]} is no argument; "
        'write {"tensor": "x"} for a tensor, and {"dict": {...}} for a dict'
    )


def _has_fields(node: dict[str, Any], fields: dict[str, Any]) -> bool:
    return node.keys() == fields.keys() and all(isinstance(node[key], cls) for key, cls in fields.items())


def container_items(node: JsonNode) -> list[tuple[str, JsonNode]] | None:
    """Return a container's items, each with its step (`[0]`, `.weight`). Return None if the node is no container."""
    tag = tag_of(node)
    if isinstance(node, list) or tag in SEQUENCE_TAGS:
        items = node if tag is None else node[tag]
        return [(f"[{index}]", item) for index, item in enumerate(items)]
    if tag in DICT_TAGS:
        return [(path_suffix_for_key(key), item) for key, item in mapping_items(node[tag])]
    if tag in ("object", "namedtuple"):
        return [(f".{name}", item) for name, item in node["fields"].items()]
    # The tag "type" wraps a value of a framework's class, such as a dtype. A wrapped scalar counts as a single value.
    if tag == "type" and not node["type"].endswith(".scalar"):
        return [("", node["value"])]
    return None


def path_suffix_for_key(key: JsonNode) -> str:
    """Return the step that leads from a mapping to the item with this key."""
    return f".{key}" if isinstance(key, str) else f"[{key}]"


def mapping_items(items: dict[str, JsonNode] | list[Any]) -> list[tuple[JsonNode, JsonNode]]:
    """Return a mapping's keys and values.

    `items` is a JSON object if all the keys are strings. Otherwise it is a list of `[key, value]` pairs.
    """
    if isinstance(items, dict):
        return list(items.items())
    if not all(isinstance(pair, list) and len(pair) == 2 for pair in items):
        raise UsageError("a dict is written as an object, or as a list of [key, value] pairs")
    return [(key, value) for key, value in items]


def leaf_nodes(node: JsonNode, path: str = "", depth: int = 0) -> Iterator[tuple[str, JsonNode]]:
    """Yield the path and the node of each leaf, which is a node that is no container. Paths start with `path`."""
    if depth > MAX_DEPTH:
        raise UsageError(f"arguments nest deeper than the limit of {MAX_DEPTH}")
    items = container_items(node)
    if items is None:
        yield path, node
        return
    for step, item in items:
        yield from leaf_nodes(item, path + step, depth + 1)


def find_tagged(node: JsonNode, tag: str) -> list[str]:
    """Return the values of the leaves that have this tag. For the tag `"tensor"`, those are the tensors' names."""
    return [leaf[tag] for _, leaf in leaf_nodes(node) if isinstance(leaf, dict) and tag in leaf]


def format_node(node: JsonNode) -> str:
    """Return the tree as one line of text, much as Python would print the value."""
    tag = tag_of(node)
    items = container_items(node)
    if items is None or tag == "type":
        return _format_single_value(tag, node)
    if tag is None or tag in SEQUENCE_TAGS:
        return _format_sequence(tag, items)
    class_name = "dict" if tag in DICT_TAGS else node[tag].rpartition(":")[2]
    fields = ", ".join(f"{step.removeprefix('.')}={format_node(item)}" for step, item in items)
    return f"{class_name}({fields})"


def _format_sequence(tag: str | None, items: list[tuple[str, JsonNode]]) -> str:
    text = ", ".join(format_node(item) for _, item in items)
    if tag is None:
        return f"[{text}]"
    if tag == "tuple":
        return f"({text})"
    return f"{tag}({text})"


def _format_single_value(tag: str | None, node: JsonNode) -> str:
    match tag:
        case None:
            return repr(node)
        case "tensor" | "float" | "int" | "name":
            return str(node[tag])
        case "enum":
            return f"{node[tag].rpartition(':')[2]}.{node['member']}"
        case "type":
            return f"{node[tag]}({format_node(node['value'])})"
    return f"<{tag} {node[tag]}>"
