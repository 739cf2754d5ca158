"""Comparing two runs that do not make the same calls, by finding which of their tensors stand for the same thing."""
