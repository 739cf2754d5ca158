"""Tensors of which a call touches only a few rows of the first dimension, as `Arg(rows=...)` declares."""
