"""Reviewing a failure, for the kinds of result in which a right kernel may differ by more than the usual limits.

| Module          | The failure that it reviews                                                |
|-----------------|----------------------------------------------------------------------------|
| `choices`       | Indices that were chosen among nearly equal scores                         |
| `quantised`     | 8-bit integers that were rounded from floats                               |
| `rounded_steps` | A float32 result whose steps may have been rounded to 16 bits              |
| `other_truths`  | Any floats, if the reference's result in float64 is not the only right one |
"""
