"""Stress-testing a kernel: deriving unusual calls from those that a program made, and judging the kernel on each.

- A *variant* is a copy of a recorded call with other sizes, layouts or values.
- An *attempt* is a variant, with the way to run it. A *family* is one way to derive attempts, such as changing sizes.
- A variant is *valid* if the op's real callers could have made it, and the trusted reference gives a finite result for
  it.
- A *fault* is a wrong value, a write outside a buffer, a crash or a hang.

| Module                    | What it does                                                                      |
|---------------------------|-----------------------------------------------------------------------------------|
| `api`, `many_ops`         | Stress one case in this process, or many ops in worker processes                  |
| `one_op`, `scheduling`    | Share one op's time among its recorded calls and the families                     |
| `kinds`                   | Groups the cases of an op that differ only in their sizes, numbers and values     |
| `study/`, `stressed_call` | Learn which sizes change together and which inputs matter, and hold what is known |
| `valid_inputs/`           | Draws new inputs that keep what the op may rely on, such as sorted indices        |
| `families/`               | Makes the attempts                                                                |
| `variant_runner`, `jobs/` | Run a variant on the reference or on the kernel, and judge the kernel             |
| `faults`, `shrinking`     | Confirm a fault, make its case smaller, and say which inputs cause it             |
| `results`, `saving`       | Hold what each family found, and write the faults as cases                        |
"""
