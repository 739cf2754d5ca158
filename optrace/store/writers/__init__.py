"""The files that a recording process writes while the program runs: its logs, and the values of its cases."""
