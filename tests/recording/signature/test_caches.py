"""Large plain arguments do not pile up in memory."""

import pytest

from support import python, write


@pytest.mark.parametrize(
    ("mode", "call"),
    [
        (1, "f(bytes([i]) * 300_000)"),
        (2, "f(300_000 + i)"),  # the result is large
        (3, "f(str(i) + 'a' * 1_000_000)"),
    ],
)
def test_memory_is_flat(mode, call):
    program = f"""
        import tracemalloc, optrace
        f = optrace.op("f")(lambda x: bytes(x) if isinstance(x, int) else None)
        f(0)
        tracemalloc.start()
        for i in range(150):
            {call}
            if i in (49, 149):
                print(tracemalloc.get_traced_memory()[1] >> 20)
    """
    done = python(write("program.py", program), GEN_CASE=mode, GEN_CASE_LOG="log.jsonl")
    early_megabytes, late_megabytes = map(int, done.stdout.split())
    assert late_megabytes - early_megabytes < 20
