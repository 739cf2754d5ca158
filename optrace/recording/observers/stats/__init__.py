"""The option `--stats`, which logs a fingerprint of each result: a few statistics, such as its norm and its hash."""
