"""Simulating the rounding errors of a correct kernel, and comparing a real kernel's errors with them."""
