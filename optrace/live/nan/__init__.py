"""`optrace watch --nan`, which reports the first call that makes a NaN or a harmful Inf, while the program runs."""
