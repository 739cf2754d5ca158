"""From a failure to its cause: diff, reduce, repro and bench."""
