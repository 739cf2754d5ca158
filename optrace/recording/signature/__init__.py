"""Recognising a call by its signature, which is all that can be said of it without its tensors' values."""
