"""`optrace.tap`, and the recording of calls that happen inside compiled code."""
