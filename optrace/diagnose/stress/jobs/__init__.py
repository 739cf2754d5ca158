"""The *jobs* of a stress test, which each run a kernel or its reference on one case, and the code that runs jobs."""
