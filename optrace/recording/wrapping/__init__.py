"""The functions that a program calls to have something recorded: the wrappers of `@optrace.op`, and `optrace.tap`."""
