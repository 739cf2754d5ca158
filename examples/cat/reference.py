"""Concatenation from its definition, without a library's own: each input is a band of columns in a matrix."""

import math

import optrace


@optrace.implements("cat", framework="numpy")
def cat(inputs, dim, out):
    rows = math.prod(out.shape[:dim])
    matrix, start = out.reshape(rows, -1), 0
    for x in inputs:
        width = x.size // rows
        matrix[:, start : start + width] = x.reshape(rows, width)
        start += width
