"""Writing the files of a program that is being recorded: the logs of its calls, and the values of its tensors."""
