"""Calling a function on fresh, guarded arguments, and observing what it did."""
