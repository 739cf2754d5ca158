"""Collectives on `torch.distributed`. Each function runs on every rank, with that rank's inputs."""

from functools import cache

import torch
import torch.distributed as dist

import optrace

DTYPES = ["int32", "float16", "bfloat16", "float32"]


@optrace.implements("AllGather", dtypes=DTYPES)
def all_gather(x):
    parts = [torch.empty_like(x) for _ in range(dist.get_world_size())]
    dist.all_gather(parts, x)
    return torch.cat(parts)


@optrace.implements("AllReduce", dtypes=DTYPES)
def all_reduce(x, group=None):
    total = x.clone()
    dist.all_reduce(total, group=group)
    return total


@optrace.implements("ReduceScatter", dtypes=DTYPES)
def reduce_scatter(x, world_size, outputs):
    """`world_size` comes from the case's params, and `outputs` are poisoned buffers to fill."""
    dist.reduce_scatter(outputs[0], list(x.chunk(world_size)))


@optrace.implements("AllReduceAddAllReduce", dtypes=DTYPES)
def all_reduce_add_all_reduce(x, residual):
    return all_reduce(all_reduce(x) + residual)


@optrace.implements("GridReduce", dtypes=DTYPES)
def grid_reduce(x, y, columns):
    """The ranks form a grid. `x` is summed over the rank's row, and `y` over its column."""
    row, column = _grid_groups(columns)
    return all_reduce(x, row), all_reduce(y, column)


@cache
def _grid_groups(columns):
    grid = torch.arange(dist.get_world_size()).view(-1, columns)
    return [dist.new_subgroups_by_enumeration(lines.tolist())[0] for lines in (grid, grid.T)]
