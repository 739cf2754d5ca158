"""The default criterion, which compares a kernel's result with the expected one and needs no tolerance from the user.

A result fails if rounding cannot explain its errors. Integers must be equal. Floats pass if each element is within its
allowed error, and the elements together show no fault, such as all being 1% too large. An array is judged one tile (a
cache-sized box of elements) at a time.

These are the modules, in the order in which they act:

| Module          | Job                                                                                        |
|-----------------|--------------------------------------------------------------------------------------------|
| `criterion`     | Goes through the tiles, and gives the metrics and the reason for a failure                 |
| `quick_pass`    | Passes most correct tiles cheaply, and never fails a tile                                  |
| `tile_score`    | Compares each error in the remaining tiles with its allowed error, using the modules below |
| `scale`         | Finds how large the values in each element's row and column usually are                    |
| `tolerance`     | Has the rounding limits of each dtype, and computes each element's allowed error from them |
| `extra_results` | Holds other results of the op, such as the reference's result from float64 inputs          |
| `nudges`        | Changes the inputs slightly, to learn how large the values are that the op adds up         |
| `noise`         | Estimates from the extra results how much error rounding makes in this op                  |
| `simulation`    | Measures that error directly, from runs in which every intermediate value is rounded       |
| `probes`        | Holds the op's results on inputs that were changed more, as by giving them random signs    |
| `cancellation`  | Finds from those results the error of values that cancel, or cross a threshold, in the op  |
| `widening`      | Raises the allowed errors where many elements have errors of about one size                |
| `shared_faults` | Looks for faults that show only in many elements together, with `bias` and `last_rounding` |

`optrace.metrics.reruns.escalation` decides when the op is run again to get the extra results.
"""
