"""Keeping optrace's work apart from the program's signal handlers, forks and random numbers."""
