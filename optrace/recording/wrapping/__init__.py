"""What stands between a program and the dispatcher: the wrappers of `@optrace.op`, and `optrace.tap`."""
