"""The mathematics of each op, with the mistakes that a faulty kernel can make in it.

A formula takes `calc`, an `Arithmetic`, and then the op's arguments as arrays. It does its sums and matmuls through
`calc`, and makes a mistake where `calc.has_flaw` is true. `calc.xp` is NumPy, or JAX's copy of it.
"""
