"""From a failure to its cause: comparing runs, finding NaNs, reducing cases, and timing kernels."""
