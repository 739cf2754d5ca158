"""Simulated honest kernels: `runs` gets their results, and `noise` measures a kernel against them."""
