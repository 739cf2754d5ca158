"""optrace's support for PyTorch: its tensors, the recording of its ops and modules, and the replay of its ops."""
