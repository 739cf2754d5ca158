"""Comparing two runs call by call, to find where they part."""
