"""What the adapter knows of PyTorch's layers, and of the tensors that tensor parallelism gives them."""
