"""Recording only the parts of a program that the user has chosen with `--steps`, `--modules` and `--ranks`.

A step is one turn of the program's main loop, and this package also counts the steps. A module is a layer of the model,
and a rank is one process of a distributed job.
"""
