"""`optrace watch`, which judges each call of an operator while the program runs.

It gets the calls from the package `recording`, and judges them with the package `replay`.
"""
