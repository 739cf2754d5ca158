"""The default criterion, which needs no tolerance from the user.

Integers must be equal. Floats pass if each element is within its allowance, and the errors have no bias.

Terms:

- The *actual* result is the kernel's, and the *expected* result is the reference's. An element's *error* is the
  difference between the two.
- The *precise* result is the reference's from float64 inputs. It is not always available.
- A *tile* is a box of elements that fits in a CPU cache. Each tile of an array is judged separately.
- A *line* is the elements of a tile along one axis, such as a row or a column.
- The *typical size* at an element is how large the expected values in its lines usually are.
- An element's *allowance* is the largest error that rounding can explain there. Its *error ratio* is its error
  divided by its allowance, so an element whose ratio is above 1 is wrong.
- A *bias* is a relative error that the elements have in common, as when all are 1% too large.

The modules, in the order in which they act:

| Module         | Job                                                                                |
|----------------|------------------------------------------------------------------------------------|
| `criterion`    | Goes through the tiles, and gives the metrics and the reason for a failure         |
| `quick_pass`   | Passes most correct tiles cheaply. It fails none                                   |
| `tile_score`   | Works out the error ratios and the bias of any other tile, with the next four      |
| `scale`        | Finds the typical sizes                                                            |
| `tolerance`    | Has the limits of each dtype, and turns typical sizes into allowances              |
| `conditioning` | Widens the allowances by the reference's own error, if there is a precise result   |
| `bias`         | Tests for a bias                                                                   |
| `cancellation` | Is the last resort for a failed result of only a few elements, such as a loss      |

`optrace.metrics.escalation` decides when a precise result is computed, and when `cancellation` is tried.
"""
