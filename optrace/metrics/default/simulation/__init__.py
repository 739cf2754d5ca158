"""Simulating the rounding of a correct kernel. `runs` gets such results, and `noise` compares a kernel with them."""
