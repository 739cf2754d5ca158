"""Asking the reference about a call: which inputs matter, what its indices mean, and which sizes are tied."""
