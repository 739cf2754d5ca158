"""Triton: recording kernel launches, and replaying them.

| Module | Has |
|---|---|
| `hook` | `--hook triton` |
| `kernels` | The functions that optrace calls for a decorated kernel, and for a kernel that is replayed |
| `launches`, `compiled` | Recording `kernel[grid](...)`, and the launch of a kernel that is already compiled |
| `relaunch` | Launching a kernel with the arguments of a case |
| `precision` | Finding out whether a launch computes in TF32 |
| `arguments`, `addresses` | Recording Triton's own kinds of argument, and addresses that are passed as integers |
"""
