"""optrace's support for Triton: recording the launches of kernels, and replaying them.

| Module | Has |
|---|---|
| `hook` | The option `--hook triton`, which records every launch |
| `kernels` | The functions that optrace calls for a kernel with `@optrace.op`, and for a kernel that is replayed |
| `launches`, `compiled` | Recording `kernel[grid](...)`, and the launch of a kernel that is already compiled |
| `relaunch` | Launching a kernel with the arguments of a recorded launch |
| `precision` | Finding out whether a launch computes in TF32 |
| `arguments`, `addresses` | Recording arguments of Triton's own types, and addresses that are passed as integers |
"""
