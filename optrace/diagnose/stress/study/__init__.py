"""Asking the reference which inputs of a call matter, what its indices mean, and which sizes change together."""
