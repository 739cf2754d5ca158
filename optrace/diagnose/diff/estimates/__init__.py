"""Comparing two runs' calls by their fingerprints: the few numbers that `--stats` logs in place of a tensor's values.

Fingerprints show for certain whether two tensors are equal. If they are not, the error can only be estimated.
"""
