"""`optrace watch`: judging each call while the program runs. This is the one place where recording meets replay."""
