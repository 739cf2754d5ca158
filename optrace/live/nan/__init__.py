"""Naming the call that makes a NaN, or an Inf that matters, when it happens."""
