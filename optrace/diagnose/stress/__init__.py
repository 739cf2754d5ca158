"""Stressing a kernel: deriving unfriendly calls from the friendly ones that a program made, and judging it on each.

Terms:

- A *variant* is a copy of a recorded call with other sizes, layouts or values.
- An *attempt* is a variant, with the way to run it. A *family* is a source of attempts, such as `sizes`.
- A *habit* is something true of a recorded input that the op may rely on, such as indices that are sorted.
- A variant is *valid* if it keeps the habits, and the reference gives it a finite result of the usual form.
- A *subject* is one kind of call of an op, with all that was learnt about it by asking the reference.
- A *fault* is a wrong value, an overrun, a crash or a hang. A *limit* is a valid call on which the kernel raises.

| Module                | Job                                                                        |
|-----------------------|----------------------------------------------------------------------------|
| `api`, `many_ops`     | Stress one case in this process, and many ops in workers                   |
| `campaign`            | Shares an op's time among its subjects and families                        |
| `kinds`               | Sorts an op's cases into kinds of call                                     |
| `study_call/`, `call`   | Learn which sizes are tied and which inputs matter, and hold what is known |
| `valid_inputs/`             | Draws values for other sizes, so that the habits are kept                  |
| `families/`           | Makes the attempts                                                         |
| `runner`, `jobs/`     | Run a variant on the reference or the kernel, and judge it                 |
| `faults`, `shrinking` | Confirm a fault, reduce it, and say what it needs                          |
| `results`, `saving`   | Hold what each family found, and write the faults as cases                 |
"""
