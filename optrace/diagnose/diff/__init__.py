"""Comparing two runs call by call, to find where they begin to differ. Run A is trusted, and run B is examined."""
