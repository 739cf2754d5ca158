"""The logs of a run: which calls were made, when, and from where."""
