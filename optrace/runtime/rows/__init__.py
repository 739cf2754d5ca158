"""Tensors of which a call touches only a few rows of the first dimension, such as some pages of a KV cache.

The user names those rows with `Arg(rows=...)`, and only they are recorded and replayed.
"""
