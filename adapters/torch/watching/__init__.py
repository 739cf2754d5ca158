"""The PyTorch functions that `optrace watch` uses to judge a kernel's calls inside the running program."""
