"""The adapters that ship with optrace. They contain all that optrace knows of NumPy, PyTorch, JAX and Triton.

optrace finds them through entry points. Like any other adapter, they use only `optrace`'s top-level names,
`optrace.model.protocols` and `optrace.adapter_api`.
"""
