"""The files of a recording: the test cases (one recorded call each), the values of their tensors, and the call logs."""
