"""Replay on several ranks: collective cases, and sharing a corpus under a launcher such as torchrun."""
