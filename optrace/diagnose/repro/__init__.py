"""Writing a script that shows a kernel's failure where optrace is not installed. It runs a copy of optrace's code."""
