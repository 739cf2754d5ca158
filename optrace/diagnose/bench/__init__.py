"""Timing kernels on cases, in such a way that only work which was really done earns a speed-up.

A kernel can change anything in its own process, such as the clock. So that process only calls the kernel, and the
operating system takes the times. A second process times the trusted reference. A third draws the values for each call,
and judges the results.
"""
