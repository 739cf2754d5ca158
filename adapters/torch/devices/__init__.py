"""What PyTorch's accelerators need and its CPU does not: waiting, a current device, and ops that only some have."""
