"""The adapters that ship with optrace. An *adapter* teaches optrace one framework: NumPy, PyTorch, JAX or Triton.

optrace finds them through entry points. Like an adapter from any other package, they use only the top-level names of
`optrace`, and the modules `optrace.model.protocols` and `optrace.adapter_api`.
"""
