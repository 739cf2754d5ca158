"""A kernel that stretches its smaller input element by element, where it should repeat it whole."""

import optrace


@optrace.implements("*_and")
def logical_and(a, b):
    return a & b.flatten().repeat_interleave(a.numel() // b.numel()).reshape(a.shape)
