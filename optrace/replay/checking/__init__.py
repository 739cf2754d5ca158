"""Judging one observation of a call against another. Nothing here runs a kernel or reads a file."""
