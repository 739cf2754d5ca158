"""Live objects: adapter discovery, the mode stack, and argument trees to and from tensors."""
