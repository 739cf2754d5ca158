"""Running an op again, when its result and the expected one do not settle the default criterion's verdict.

| Module           | Job                                                                                     |
|------------------|-----------------------------------------------------------------------------------------|
| `escalation`     | Decides which further runs could change a verdict, and judges again with their results  |
| `output_context` | Has the functions that make those runs, which the caller supplies                       |
| `probing`        | Runs the op on changed inputs, to see whether values cancel or cross a threshold in it  |
| `small_faults`   | Checks a result that has passed for faults that are smaller than the allowed errors     |
| `repeated_bias`  | Finds one of those faults: a scalar, such as a loss, that is off on nearby inputs too   |
| `leaks`          | Finds another: small values where a mask or a ReLU should give exact zeros              |
| `small_changes`  | Finds another: a wrong change, in an op that only changes an input a little             |
"""
