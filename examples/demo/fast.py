"""A softmax that works in tiles of 16 columns, as a kernel would. It forgets the last, partial tile."""

import numpy as np

TILE = 16


def softmax(x):
    out = np.zeros_like(x)
    peak = x.max(axis=-1, keepdims=True)
    for start in range(0, x.shape[-1] - TILE + 1, TILE):
        out[..., start : start + TILE] = np.exp(x[..., start : start + TILE] - peak)
    return out / out.sum(axis=-1, keepdims=True)
