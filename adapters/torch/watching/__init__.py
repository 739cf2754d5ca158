"""The parts of PyTorch's adapter that `optrace watch` uses to judge calls inside the running program."""
