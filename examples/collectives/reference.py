"""What the collectives should give, in NumPy. Each input is a list of all ranks' values, and so is the result."""

import numpy as np


def AllGather(xs):
    return [np.concatenate(xs)] * len(xs)


def AllReduce(xs):
    return [sum(xs)] * len(xs)


def ReduceScatter(xs):
    return np.split(sum(xs), len(xs))


def AllReduceAddAllReduce(xs, residuals):
    return AllReduce([total + residual for total, residual in zip(AllReduce(xs), residuals, strict=True)])


def GridReduce(xs, ys, columns):
    places = (divmod(rank, columns) for rank in range(len(xs)))
    return [(sum(xs[row * columns :][:columns]), sum(ys[column::columns])) for row, column in places]
