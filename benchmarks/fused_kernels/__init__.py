"""This benchmark counts the mistakes that three judges make on fused kernels, with tensors from real models.

    python -m benchmarks.fused_kernels CACHE [--half development|held-out] [--list] [--ops OP ...]

The kernels are emulated in PyTorch. They are model-labelled as correct or faulty, from their code alone. A correct
kernel may sum in any order, and may round intermediate values and constants to the tensors' dtype. It keeps its sums
in float32 or better, and rounds its result to nearest. Never change a kernel or a label because of a verdict.

A false alarm is one correct kernel that fails one case. A fault is one faulty kernel in one dtype. It counts if, on
some output of some case, its L2 error is at least twice that of the noisiest correct kernel or the recorded result.
The errors are measured against the op in float64. A fault that counts escapes if no case fails it.

A label covers all dtypes. So a kernel that sums in its tensors' dtype can count as a fault in float32, where it only
sums in a noisier order.

Use the development half to improve a judge. Read only the totals of the held-out half, so that it stays a fair test.
"""
