"""Kernels that slide along a sequence or sort one. The first ones have a fault if `faulty` is true.

The last ones are right, but use other algorithms than their references, and so round in other ways.
"""

import numpy as np

from benchmarks.faulty_kernels.kernels.preconditions import right_kernel
from benchmarks.faulty_kernels.pairs import normal, pair, require


def average_pool_reference(x, width, ceil_mode):
    require(width > 0 and x.shape[1] >= width, "a window must fit")
    last_start = x.shape[1] - (1 if ceil_mode else width)
    return np.stack([x[:, start : start + width].mean(axis=1) for start in range(0, last_start + 1, width)], axis=1)


@pair(
    "sizes",
    reference=average_pool_reference,
    friendly=lambda: (normal(8, 96), 3, True),
    revealing=lambda op: op(normal(8, 97), 3, True),
)
def average_pool(x, width, ceil_mode, *, faulty):
    """A window that hangs over the end is divided by the whole width, and not by the elements that it covers.

    https://github.com/sonos/tract/pull/2851
    """
    length = x.shape[1] if ceil_mode else x.shape[1] // width * width
    starts = np.arange(0, length, width)
    counts = width if faulty else np.minimum(width, length - starts)
    return (np.add.reduceat(x[:, :length], starts, axis=1) / counts).astype(x.dtype)


def conv_state_reference(state, x):
    require(state.shape[1] > 0, "the state must have room")
    state[...] = np.concatenate([state, x], axis=1)[:, -state.shape[1] :]


def updated(op, state, *args):
    op(state, *args)
    return state


@pair(
    "sizes",
    reference=conv_state_reference,
    friendly=lambda: (normal(16, 3), normal(16, 64)),
    revealing=lambda op: updated(op, normal(16, 3), normal(16, 2)),
)
def keep_conv_state(state, x, *, faulty):
    """A chunk that is shorter than the state is put at the state's start, and the older tokens are not moved.

    It is the forward form of https://github.com/fla-org/flash-linear-attention/issues/1140
    """
    require(len(state) == len(x), "the channels must be equal")
    new_count = min(x.shape[1], state.shape[1])
    start = 0 if faulty else state.shape[1] - new_count
    state[:, :start] = state[:, new_count : new_count + start].copy()
    state[:, start : start + new_count] = x[:, x.shape[1] - new_count :]


def ring_reference(ring, x, positions):
    require(len(ring) == len(x) == len(positions), "each sequence needs a token and a position")
    ring[np.arange(len(ring)), positions % ring.shape[1]] = x


@pair(
    "values",
    reference=ring_reference,
    friendly=lambda: (normal(4, 32, 16), normal(4, 16), np.array([5, 17, 2, 11], np.int32)),
    revealing=lambda op: updated(op, normal(2, 32, 16), normal(2, 16), np.array([5, 40], np.int32)),
)
def write_ring(ring, x, positions, *, faulty):
    """The cache is a ring, but a position past its end stays at the last slot, and does not wrap around.

    It is modelled on https://github.com/sgl-project/sglang/issues/38622
    """
    length = ring.shape[1]
    for sequence, token, position in zip(ring, x, positions, strict=True):
        sequence[min(position, length - 1) if faulty else position % length] = token


@pair(
    "values",
    reference=lambda x: np.argsort(x, axis=-1, kind="stable"),
    friendly=lambda: (normal(4, 100),),
    revealing=lambda op: op(np.array([[0.0, -0.0]], np.float32)),
)
def stable_argsort(x, *, faulty):
    """Floats are sorted by their bits, so -0.0 comes before an earlier 0.0, although the two are equal.

    https://github.com/NVIDIA/cub/pull/218
    """
    require(x.dtype == np.float32, "only float32 is supported")
    bits = np.array(x if faulty else x + np.float32(0)).view(np.uint32)
    keys = np.where(bits >> 31, ~bits, bits | 0x80000000)
    return np.argsort(keys, axis=-1, kind="stable")


def causal_convolution_reference(x, taps):
    require(len(x) == len(taps) and x.size and taps.size, "each channel needs values and taps")
    return np.stack([np.convolve(row, row_taps)[: len(row)] for row, row_taps in zip(x, taps, strict=True)])


@right_kernel(reference=causal_convolution_reference, friendly=lambda: (normal(8, 128), normal(8, 48)))
def fft_convolution(x, taps):
    """Multiply spectra, which spreads the rounding error of a row's large values over all of its results."""
    length = 1 << (x.shape[1] + taps.shape[1]).bit_length()
    spectrum = np.fft.rfft(x, length) * np.fft.rfft(taps, length)
    return np.fft.irfft(spectrum, length)[:, : x.shape[1]].astype(x.dtype)


def gated_scan_reference(x, gates):
    require(x.shape == gates.shape, "the shapes must be equal")
    out = np.empty(x.shape, x.dtype)
    state = np.zeros(len(x), x.dtype)
    for step in range(x.shape[1]):
        state = out[:, step] = gates[:, step] * state + x[:, step]
    return out


@right_kernel(
    reference=gated_scan_reference,
    friendly=lambda: (normal(8, 64), np.random.uniform(0.5, 1, (8, 64)).astype(np.float32)),
)
def gated_scan(x, gates):
    """Combine steps in pairs, then in fours and so on, as a parallel scan does."""
    out, gates = x.copy(), gates.copy()
    distance = 1
    while distance < x.shape[1]:
        out[:, distance:] += gates[:, distance:] * out[:, :-distance]
        gates[:, distance:] = gates[:, distance:] * gates[:, :-distance]
        distance *= 2
    return out


def bag_sums_reference(rows, bags, bag_count):
    sums = np.zeros((bag_count, rows.shape[1]), rows.dtype)
    np.add.at(sums, bags, rows)
    return sums


@right_kernel(reference=bag_sums_reference, friendly=lambda: (normal(32, 24), np.arange(32), 32))
def sorted_bag_sums(rows, bags, bag_count):
    """Sum each run of equal bags, which needs the bags to be sorted, as the recorded ones are."""
    sums = np.zeros((bag_count, rows.shape[1]), rows.dtype)
    starts = np.flatnonzero(np.diff(bags, prepend=-1))
    if len(starts):
        sums[bags[starts]] = np.add.reduceat(rows, starts)
    return sums
