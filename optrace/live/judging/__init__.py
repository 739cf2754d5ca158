"""Judging a kernel while the program runs: the kernel gets copies of a call's inputs, and the results are compared."""
