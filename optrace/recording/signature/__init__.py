"""Recognising a call by its signature: all that can be said of it without its values."""
