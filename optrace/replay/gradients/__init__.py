"""Judging a kernel's backward pass: sending a gradient into its outputs, and comparing what reaches its inputs."""
