"""The observer behind `--stats`, which logs a fingerprint of each result: a few numbers that stand for its values."""
