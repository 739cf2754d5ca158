"""A kernel whose loop stops one input short."""

import optrace


@optrace.implements("cat", framework="torch")
def cat(inputs, dim, out):
    start = 0
    for x in inputs[:-1]:
        out.narrow(dim, start, x.shape[dim]).copy_(x)
        start += x.shape[dim]
