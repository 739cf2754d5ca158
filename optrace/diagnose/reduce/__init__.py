"""Reducing a failing case: finding the smallest case that still fails in the same way."""
