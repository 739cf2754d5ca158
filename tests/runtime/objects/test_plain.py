"""Plain objects among a call's arguments are recorded by their attributes, and other objects are not."""

import logging
import threading
from types import SimpleNamespace

import numpy as np
import pytest

import optrace
from support import record, statuses, write


class Cache:
    __slots__ = ("keys", "length")

    def __init__(self):
        self.keys = [np.ones(2)]
        self.length = 1


class Vocabulary:
    def __init__(self):
        self.ids = {str(number): number for number in range(30_000)}


def append(cache, key):
    cache.keys.append(key * cache.length)


def test_an_object_replays_on_its_class_or_on_a_namespace():
    case = record(append, Cache(), np.arange(2.0))
    assert list(case.record.tensors) == ["cache.keys[0]", "key"]
    assert optrace.check(case, append)
    assert optrace.check(case, lambda cache, key: cache.keys.append(key + 1)).status == "fail"
    kernel = (
        "import types\ndef append(cache, key):\n assert isinstance(cache, types.SimpleNamespace)\n cache.keys += [key]"
    )
    assert statuses(case.path, "--impl", write("mine.py", kernel)) == ["pass"]


def test_a_namespace_is_a_plain_object():
    case = record(append, SimpleNamespace(keys=[], length=2), np.arange(2.0))
    assert optrace.check(case, append)


@pytest.mark.parametrize("make", [logging.getLogger, threading.Thread, object, Vocabulary])
def test_an_object_that_is_more_than_its_attributes_or_is_huge_is_not_recorded(make):
    (node,) = record(lambda value: 1, make()).record.args
    assert list(node) == ["unknown"]


def test_a_credential_in_an_object_is_withheld_though_the_object_was_first_a_result():
    client = SimpleNamespace(api_key="FAKE-secret")
    cases = [record(lambda: client), record(lambda client, url: 1, client, "see FAKE-secret")]
    assert not any("FAKE" in case.path.read_text() for case in cases)
