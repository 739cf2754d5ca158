"""The one policy that decides which values a call keeps, and in which encoding."""

from collections import defaultdict
from typing import Any

from optrace.model.record import Values
from optrace.recording.settings import Settings
from optrace.recording.sources import Source
from optrace.store.values import Encoding, ValueFiles

_ENCODINGS: dict[int | None, Encoding] = {None: "auto", 0: "auto", 1: "numbers", 2: "hex"}
_NOT_READ = Values(omitted="the op only writes it")
_NOT_REAL = Values(omitted="GEN_CASE_DUMP_DATA=0, and it is not marked real")

PAST_MAX_BYTES = "past the disk limit, GEN_CASE_MAX_BYTES"
PAST_LIMIT = "past GEN_CASE_LIMIT"

# The inputs that have been kept of each signature. It is the process's, and stays empty without a limit.
_kept: defaultdict[tuple[str, str], set[str]] = defaultdict(set)


class Policy:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._inputs: Encoding = "file" if settings.data_file else _ENCODINGS[settings.data]
        self._outputs = (
            _ENCODINGS[settings.data_output] if settings.data_output and not settings.data_file else self._inputs
        )

    def has_room(self, signature: str) -> bool:
        limit = self._settings.limit
        return limit is None or len(_kept[self._settings.dir, signature]) < limit

    def count(self, signature: str, inputs: str) -> bool:
        """Count these inputs against the limit, unless another thread has just taken the last place."""
        if self._settings.limit is None:
            return True
        kept = _kept[self._settings.dir, signature]
        kept.add(inputs)
        if len(kept) > self._settings.limit:
            kept.discard(inputs)
        return inputs in kept

    def input(self, source: Source, live: Any, files: ValueFiles) -> Values:
        if source.tensor.role == "out":
            return _NOT_READ
        if self._settings.data == 0 and not source.tensor.real:
            return _NOT_REAL
        return source.take(live, self._inputs, files)

    def why_no_outputs(self, before: list[Values]) -> str | None:
        if self._settings.data_output is not None:
            return None if self._settings.data_output else "GEN_CASE_DUMP_DATA_OUTPUT=0"
        for values in before:
            if values.omitted and values is not _NOT_READ:
                return "not all inputs were kept"
        return None

    def output(self, source: Source, live: Any, files: ValueFiles) -> Values:
        return source.take(live, self._outputs, files)

    def has_changed(self, source: Source, live: Any, before: Values) -> bool:
        """By its bits. Version counters miss kernels that write through raw pointers."""
        if before.omitted:
            return source.tensor.role in ("out", "inout")
        after = source.take(live, self._inputs, {})
        # As numbers, -0.0 equals 0.0. And JAX deletes a donated input, which is no change that a kernel must repeat.
        return not after.omitted and (after != before or (after.numbers is not None and str(after) != str(before)))
