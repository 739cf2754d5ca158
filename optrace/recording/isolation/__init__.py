"""Keeping optrace's work from disturbing the recorded program's signal handlers, forks, imports and random numbers."""
