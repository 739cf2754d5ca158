"""Metrics and criteria: how two arrays are compared."""
