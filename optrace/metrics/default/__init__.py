"""The default criterion, which needs no tolerance from the user.

A result fails if rounding cannot explain its distance from the truth. Integers must be equal. Floats pass if
each element is within its allowance, and the errors together show no fault.

Terms:

- The *actual* result is the kernel's, and the *expected* result is the trusted one: recorded, or a reference's.
- The *precise* result is the trusted function's from float64 inputs. It stands for the truth, where it can be had.
- A *nudge* changes the inputs slightly. How far the precise result then moves shows how large an element's *terms* are:
  the values that were added up to make it.
- A *tile* is a box of elements that fits in a CPU cache. Each tile of an array is judged separately.
- A *line* is the elements of a tile along one axis, such as a row or a column.
- The *typical size* at an element is how large the expected values in its lines usually are.
- An element's *allowance* is the largest error that rounding can explain there. Its *error ratio* is its error
  divided by its allowance, so an element whose ratio is above 1 is wrong.
- A *shared fault* shows only in many elements together. A *bias* is one, as when all are 1% too large.

The modules, in the order in which they act:

| Module          | Job                                                                               |
|-----------------|-----------------------------------------------------------------------------------|
| `criterion`     | Goes through the tiles, and gives the metrics and the reason for a failure        |
| `quick_pass`    | Passes most correct tiles cheaply. It fails none                                  |
| `tile_score`    | Works out the error ratios of any other tile, with the modules below              |
| `scale`         | Finds the typical sizes                                                           |
| `tolerance`     | Has the limits of each dtype, and turns typical sizes into allowances             |
| `evidence`      | Holds the precise, the recorded and the nudged results                            |
| `nudges`        | Finds the sizes of the terms, and whether the op only sums products               |
| `noise`         | Measures from the evidence how much error rounding makes in this op               |
| `simulation`    | Measures that directly in 16 bits, from runs in which every step is rounded       |
| `probes`        | Holds results from inputs with other signs, shrunk inputs and larger steps        |
| `hidden_terms`  | Finds from the probes the error of values that cancel, or jump, inside the op     |
| `widening`      | Widens the allowances where many elements have errors of one size                 |
| `shared_faults` | Looks for a shared fault, with `bias` and `last_rounding`                         |

`optrace.metrics.escalation` decides when the precise and the nudged results are computed.
"""
