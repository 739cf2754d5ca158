"""Counting NaNs and infinities, and telling from the counts whether a call made them and whether they are intended."""
