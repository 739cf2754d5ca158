"""PyTorch: tensors, the dispatcher hook, ATen ops and collectives."""
