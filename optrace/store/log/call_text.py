"""Formatting the parts of the line of text that describes one call.

Such lines are printed by `optrace log`, and by a running program that logs its calls as text. A *step* is one turn of
the program's main loop, and a *rank* is the number of one of its processes.
"""

import time
from functools import lru_cache

from optrace.model.nodes import find_tagged, format_node
from optrace.model.record import JsonNode, Record

_LONGEST_ARGUMENT = 400  # characters
_NANOSECONDS_PER_SECOND = 10**9


def plain_arguments(record: Record) -> dict[str, JsonNode]:
    """Return the arguments of a recorded call that contain no tensor, by name and in their JSON form.

    They include `record.params`, which has the default values of the arguments that the caller left out.
    """
    arguments = [*record.named_arguments, *record.params.items()]
    return {name: node for name, node in arguments if not find_tagged(node, "tensor")}


def format_arguments(arguments: dict[str, JsonNode]) -> list[str]:
    """Return a text such as `eps=1e-06` for each argument. A long value is cut short."""
    return [f"{name}={_shorten(format_node(node))}" for name, node in arguments.items()]


def _shorten(text: str) -> str:
    return text if len(text) <= _LONGEST_ARGUMENT else f"{text[: _LONGEST_ARGUMENT - 3]}..."


def format_moment(time_ns: int, rank: int, step: int) -> str:
    """Return the start of a call's line, such as "14:03:27.512084  rank 0  step 12". It has the local time."""
    seconds, nanoseconds = divmod(time_ns, _NANOSECONDS_PER_SECOND)
    return f"{_format_time_of_day(seconds)}.{nanoseconds // 1000:06}  rank {rank}  step {step}"


@lru_cache(16)
def _format_time_of_day(seconds: int) -> str:
    try:
        return time.strftime("%H:%M:%S", time.localtime(seconds))
    except (OverflowError, OSError, ValueError):  # A damaged log may have any integer for a time.
        return "??:??:??"


def without_package_folder(site: str) -> str:
    """Return `site`, which is a `file:line`, without the part up to `site-packages/` or `dist-packages/`."""
    return site.rpartition("-packages/")[2] if "/site-packages/" in site or "/dist-packages/" in site else site
