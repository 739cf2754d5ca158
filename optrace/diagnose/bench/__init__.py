"""Timing kernels on cases, in such a way that only work which was really done earns a speed-up.

A kernel can change anything in its own process. So that process only makes calls. The operating system reads the clock,
a second process times the reference, and a third draws the values for each call and judges what came back.
"""
