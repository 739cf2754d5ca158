"""The parts of a call's line of text that capture's mode 3 (log lines only) and `optrace log` share.

A step is one turn of the program's main loop, and a rank is one of its processes.
"""

import time
from functools import lru_cache

from optrace.model.nodes import find_tagged, format_node
from optrace.model.record import JsonNode, Record

_LONGEST_ARGUMENT = 400  # characters
_NANOSECONDS_PER_SECOND = 10**9


def plain_arguments(record: Record) -> dict[str, JsonNode]:
    """Return, by name, the arguments of a case that contain no tensor, with the defaults that the call left out."""
    arguments = [*record.named_arguments, *record.params.items()]
    return {name: node for name, node in arguments if not find_tagged(node, "tensor")}


def format_arguments(arguments: dict[str, JsonNode]) -> list[str]:
    """Return a text such as `eps=1e-06` for each argument. A long value is cut short."""
    return [f"{name}={_shorten(format_node(node))}" for name, node in arguments.items()]


def _shorten(text: str) -> str:
    return text if len(text) <= _LONGEST_ARGUMENT else f"{text[: _LONGEST_ARGUMENT - 3]}..."


def format_moment(time_ns: int, rank: int, step: int) -> str:
    """Return the start of a call's line, such as "14:03:27.512084  rank 0  step 12". The time is the local one."""
    seconds, nanoseconds = divmod(time_ns, _NANOSECONDS_PER_SECOND)
    return f"{_format_time_of_day(seconds)}.{nanoseconds // 1000:06}  rank {rank}  step {step}"


@lru_cache(16)
def _format_time_of_day(seconds: int) -> str:
    try:
        return time.strftime("%H:%M:%S", time.localtime(seconds))
    except (OverflowError, OSError, ValueError):  # A damaged log may have any integer for a time.
        return "??:??:??"


def without_package_folder(site: str) -> str:
    """Return a call's `file:line` from its package's name on, if the file belongs to an installed package."""
    return site.rpartition("-packages/")[2] if "/site-packages/" in site or "/dist-packages/" in site else site
