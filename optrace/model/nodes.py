"""Argument trees as JSON.

`null`, booleans, numbers, strings and lists stand for themselves. Anything else is an object whose first
key is one of the tags below, such as `{"tensor": "x"}` or `{"tuple": [1, 2]}`.
"""

from collections.abc import Iterator
from typing import Any

from optrace.model.errors import UsageError
from optrace.model.record import Node

MAX_DEPTH = 100

SEQUENCES = ("tuple", "set", "frozenset", "slice", "range")
MAPPINGS = ("dict", "ordered_dict")

# Each tag's keys, and the type of what each key holds.
_SHAPES: dict[str, dict[str, Any]] = {
    **{tag: {tag: list} for tag in SEQUENCES},
    **{tag: {tag: dict | list} for tag in MAPPINGS},
    **{tag: {tag: str} for tag in ("tensor", "float", "int", "bytes", "text", "name")},
    **{tag: {tag: str} for tag in ("context", "unknown", "omitted")},
    "complex": {"complex": list},
    "ellipsis": {"ellipsis": object},
    "enum": {"enum": str, "member": str | int},
    "object": {"object": str, "fields": dict},
    "namedtuple": {"namedtuple": str, "fields": dict},
    "type": {"type": str, "value": object},
}


def tag_of(node: Node) -> str | None:
    """The node's tag, or None for one that stands for itself."""
    if not isinstance(node, dict):
        return None
    if len(node) == 1 and type(node.get("tensor")) is str:
        return "tensor"
    for tag in node:
        shape = _SHAPES.get(tag)
        if shape and shape.keys() == node.keys() and all(isinstance(node[k], t) for k, t in shape.items()):
            return str(tag)
    raise UsageError(
        f"an object with the keys {list(node)[:5]} is no argument; "
        'write {"tensor": "x"} for a tensor, and {"dict": {...}} for a dict'
    )


def children(node: Node) -> list[tuple[str, Node]] | None:
    """What a container holds, each item with its step in a path (`[0]`, `.weight`). None for a leaf."""
    tag = tag_of(node)
    if isinstance(node, list) or tag in SEQUENCES:
        return [(f"[{i}]", item) for i, item in enumerate(node[tag] if tag else node)]
    if tag in MAPPINGS:
        return [(f".{key}" if isinstance(key, str) else f"[{key}]", item) for key, item in mapping_items(node[tag])]
    if tag in ("object", "namedtuple"):
        return [(f".{name}", item) for name, item in node["fields"].items()]
    if tag == "type" and not node["type"].endswith(".scalar"):
        return [("", node["value"])]
    return None


def mapping_items(items: dict[str, Node] | list[Any]) -> list[tuple[Node, Node]]:
    """A mapping's items. One whose keys are not all strings is written as a list of pairs."""
    if isinstance(items, dict):
        return list(items.items())
    if not all(isinstance(pair, list) and len(pair) == 2 for pair in items):
        raise UsageError("a dict is written as an object, or as a list of [key, value] pairs")
    return [(key, value) for key, value in items]


def leaves(node: Node, path: str = "", depth: int = 0) -> Iterator[tuple[str, Node]]:
    if depth > MAX_DEPTH:
        raise UsageError(f"arguments nest deeper than the limit of {MAX_DEPTH}")
    items = children(node)
    if items is None:
        yield path, node
    for step, item in items or ():
        yield from leaves(item, path + step, depth + 1)


def find_tagged(node: Node, tag: str) -> list[str]:
    """What the leaves with this tag say: `tagged(args, "tensor")` lists the tensors' names."""
    return [leaf[tag] for _, leaf in leaves(node) if isinstance(leaf, dict) and tag in leaf]


def format_node(node: Node) -> str:
    """The tree in one line, much as Python would print it."""
    tag, items = tag_of(node), children(node)
    if items is None:
        return _show_leaf(tag, node)
    if tag == "type":
        return f"{node['type']}({format_node(node['value'])})"
    if tag is None or tag in SEQUENCES:
        inner = ", ".join(format_node(item) for _, item in items)
        return f"[{inner}]" if tag is None else f"{'' if tag == 'tuple' else tag}({inner})"
    inner = ", ".join(f"{step.removeprefix('.')}={format_node(item)}" for step, item in items)
    return f"{'dict' if tag in MAPPINGS else node[tag].rpartition(':')[2]}({inner})"


def _show_leaf(tag: str | None, node: Node) -> str:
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
