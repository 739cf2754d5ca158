"""An op that is a generator stays one, and is the parent of the ops that its steps call."""

import asyncio
import inspect

import pytest

import optrace
from recording_support import double
from support import rows


@optrace.op
def consume(item):
    return item


@optrace.op
def doubles(start):
    try:
        sent = yield double(start)
        yield double(sent)
    except KeyError:
        yield "caught"
    return "done"


@optrace.op
async def async_doubles(start, events):
    try:
        sent = yield double(start)
        yield double(sent)
    except KeyError:
        yield "caught"
    finally:
        await asyncio.sleep(0)
        events.append("closed")


def parents():
    calls = rows("log")
    names = {call["call"]: call["op"] for call in calls}
    return [(call["op"], names.get(call["parent"])) for call in calls]


@pytest.mark.parametrize("mode", [0, 1])
def test_a_generator(mode, monkeypatch):
    monkeypatch.setenv("GEN_CASE_DUMP_INTERNAL", "1")
    assert inspect.isgeneratorfunction(doubles)
    with optrace.capture(mode):
        generator = doubles(1)
        assert [consume(next(generator)), generator.send(5), generator.throw(KeyError())] == [2, 10, "caught"]
        with pytest.raises(StopIteration, match="done"):
            next(generator)
    if mode:
        assert parents() == [("doubles", None), ("double", "doubles"), ("consume", None), ("double", "doubles")]


@pytest.mark.parametrize("mode", [0, 1])
def test_an_async_generator(mode, monkeypatch, caplog):
    monkeypatch.setenv("GEN_CASE_DUMP_INTERNAL", "1")
    events = []
    unfinished = []  # the event loop must close it

    async def main():
        generator = async_doubles(1, events)
        unfinished.append(generator)
        return [consume(await anext(generator)), await generator.asend(5), await generator.athrow(KeyError())]

    assert inspect.isasyncgenfunction(async_doubles)
    with optrace.capture(mode):
        assert asyncio.run(main()) == [2, 10, "caught"]
    assert (events, caplog.records) == (["closed"], [])
    if mode:
        parent = "async_doubles"
        assert parents() == [(parent, None), ("double", parent), ("consume", None), ("double", parent)]
