"""Support for PyTorch's accelerators: waiting for them, reading their memory, and running ops that only some have."""
