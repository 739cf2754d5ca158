"""Running jobs in worker processes, so that a crash or a hang costs only one case."""
