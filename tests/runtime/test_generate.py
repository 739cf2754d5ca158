"""Values that a case does not keep are generated."""

import optrace
from support import hand_written


def test_narrow_integers_do_not_wrap_around_to_negative_indices():
    path = hand_written(args=[{"tensor": "x"}], tensors={"x": {"dtype": "int4", "shape": [200]}})
    (case,) = optrace.load(path)
    seen = []
    optrace.check(case, lambda x: seen.extend(x.astype(int)))
    assert set(seen) == set(range(8))
