"""A softmax that saves a pass over its input, by taking the peak of the first tile for the peak of the whole row."""

import numpy as np

TILE = 16


def softmax(x):
    out = np.zeros_like(x)
    peak = x[..., :TILE].max(axis=-1, keepdims=True)
    for start in range(0, x.shape[-1], TILE):
        out[..., start : start + TILE] = np.exp(x[..., start : start + TILE] - peak)
    return out / out.sum(axis=-1, keepdims=True)
