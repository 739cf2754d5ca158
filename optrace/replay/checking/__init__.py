"""Judging what a kernel's call gave against what was expected. Nothing here runs a kernel or reads a file."""
