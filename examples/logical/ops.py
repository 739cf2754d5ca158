"""Logical ops on booleans, in both of PyTorch's spellings. Run with GEN_CASE=2, it records their eager results."""

import torch

import optrace

SHAPES = [((4,), (4,)), ((2, 2), (2, 2)), ((4,), (1,)), ((1, 3, 2), (2,)), ((2, 3, 4), (3, 4))]


@optrace.op
def operator_and(a, b):
    return a & b


@optrace.op
def operator_or(a, b):
    return a | b


@optrace.op
def operator_xor(a, b):
    return a ^ b


@optrace.op
def operator_not(a):
    return ~a


@optrace.op
def bitwise_and(a, b):
    return torch.bitwise_and(a, b)


@optrace.op
def bitwise_or(a, b):
    return torch.bitwise_or(a, b)


@optrace.op
def bitwise_xor(a, b):
    return torch.bitwise_xor(a, b)


@optrace.op
def bitwise_not(a):
    return torch.bitwise_not(a)


def booleans(shape, period):
    """Runs of true and false. Two tensors with periods 1 and 2 meet in every combination."""
    return (torch.arange(torch.Size(shape).numel()) // period % 2 == 0).reshape(shape)


if __name__ == "__main__":
    for left, right in SHAPES:
        a, b = booleans(left, 2), booleans(right, 1)
        for binary in (operator_and, operator_or, operator_xor, bitwise_and, bitwise_or, bitwise_xor):
            binary(a, b)
        for unary in (operator_not, bitwise_not):
            unary(a)
