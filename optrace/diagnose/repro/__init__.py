"""Writing a script that shows a failure where optrace is not installed. It runs a copy of replay's own code."""
