"""Triton: recording kernel launches, and replaying them."""
