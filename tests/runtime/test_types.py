"""Classes that users register, and the cache of types."""

import gc
import weakref

import numpy as np

import optrace
from support import record


def test_register_type_teaches_a_class():
    class Ragged(list):  # It is more than its attributes.
        @property
        def rows(self):
            return list(self)

    def total(ragged):
        return sum(row.sum() for row in ragged.rows)

    ragged = Ragged([np.ones(2), np.ones(3)])
    assert "register_type" in optrace.check(record(total, ragged), total).reason
    optrace.register_type(Ragged, lambda value: value.rows, Ragged)
    assert optrace.check(record(total, ragged), total)


def test_a_tensor_class_can_be_registered_after_it_was_recorded():
    class Tagged(np.ndarray):
        pass

    def total(x):
        return float(x.sum())

    x = np.ones(3).view(Tagged)
    assert "cannot be rebuilt" in optrace.check(record(total, x), total).reason
    optrace.register_type(Tagged, np.asarray, lambda array: array.view(Tagged))
    assert optrace.check(record(total, x), total)


def test_the_cache_of_types_does_not_keep_every_class_alive():
    instances = [type("Temporary", (), {})() for _ in range(5000)]
    first_class = weakref.ref(type(instances[0]))
    record(lambda values: None, instances, mode=1)
    del instances
    gc.collect()
    assert first_class() is None
