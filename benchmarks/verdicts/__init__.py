"""Planted faults and honest variants of real kernels, judged by optrace's default criterion and its peers."""
