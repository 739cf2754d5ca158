"""Replay on several ranks: cases that the ranks run together, and splitting cases among torchrun's processes."""
