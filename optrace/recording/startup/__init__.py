"""Holds the `sitecustomize` of `optrace run`."""
