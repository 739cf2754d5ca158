"""Reading the logs of a program while it writes them, for `optrace log --follow`."""
