"""Habits: what is true of a recorded call's inputs, and stays true in derived calls, since the op may rely on it."""
