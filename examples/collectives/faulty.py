"""An AllReduce that is right on every rank but one."""

import torch.distributed as dist


def AllReduce(x):
    total = x.clone()
    dist.all_reduce(total)
    if dist.get_rank() == 1:
        total[-1] = x[-1]  # the last row never arrived
    return total
