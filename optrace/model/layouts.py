"""Layouts, which name the axes of a tensor with one letter each.

N is the batch, C the channels, D the depth, H the height, W the width, T the time and L the length. The layout `ARRAY`
names no axes.
"""

import sys

from optrace.model.errors import UsageError

LAYOUTS = ("ARRAY", "NCHW", "NHWC", "HWCN", "NDHWC", "NCDHW", "TNC", "NTC", "NLC", "NC", "NCL")
AXES = ("N", "C", "D", "H", "W")  # the axes that can be looked up by their letter


def layout_named(spelling: str) -> str:
    """Return the standard name of a layout that is spelt like `nchw` or `LAYOUT_NCHW`."""
    name = spelling.strip().upper().removeprefix("LAYOUT_")
    if name not in LAYOUTS:
        raise UsageError(f"unknown layout {spelling!r}; the layouts are {', '.join(LAYOUTS)}")
    # The JSON encoder leaves out a field only if its value is the very same object as the field's default.
    return sys.intern(name)


def axis_of(layout: str, axis: str, rank: int) -> int:
    """Return the position of the axis called `axis`, in a tensor of this layout and rank."""
    if layout == "ARRAY" or axis not in AXES or axis not in layout:
        raise UsageError(f"layout {layout} has no axis {axis}")
    if rank != len(layout):
        raise UsageError(f"layout {layout} needs {len(layout)} dimensions, not {rank}")
    return layout.index(axis)
