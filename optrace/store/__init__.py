"""The files of a recording: the cases, the values of their tensors, and the logs of calls."""
