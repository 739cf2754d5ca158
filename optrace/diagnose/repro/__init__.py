"""A script that shows a failure where optrace is not installed. It runs a copy of optrace's own executor."""
