"""From a failure to its cause: comparing runs, finding NaNs, shrinking failed test cases, and timing kernels."""
