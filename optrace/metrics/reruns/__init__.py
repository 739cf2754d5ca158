"""Running an op again, when its result and the expected one do not settle the default criterion's verdict.

| Module            | Job                                                                                       |
|-------------------|-------------------------------------------------------------------------------------------|
| `escalation`      | Decides which further runs could change a verdict                                         |
| `output_context`  | Has the functions that make those runs, which the caller supplies                         |
| `untouched`       | Leaves out the elements that the op only keeps from an input, as it keeps most of a cache |
| `with_truth`      | Judges again by the reference's result in float64, and by its runs on changed inputs      |
| `without_truth`   | Reviews a verdict if there is no such result                                              |
| `probing`         | Runs the op on changed inputs, to see whether values cancel or cross a threshold in it    |
| `mixed_precision` | Finds the float32 outputs that have the errors of matrix products in 16 bits              |
| `failure_reviews` | Reviews the failures of some kinds of result, such as indices and quantised values        |
| `small_faults`    | Checks a result that has passed for faults that are smaller than the allowed errors       |
| `repeated_bias`   | Finds one of those faults: a scalar, such as a loss, that is off on nearby inputs too     |
| `leaks`           | Finds another: small values where a mask or a ReLU should give exact zeros                |
| `small_changes`   | Finds another: a wrong change, in an op that only changes an input a little               |
"""
