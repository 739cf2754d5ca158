"""Finding cases whose equal inputs gave different outputs. No kernel can pass them both."""

import xxhash

from optrace.store.case import Case
from optrace.store.case_file import encode_json


class Conflicts:
    def __init__(self) -> None:
        self.pairs: list[tuple[str, str]] = []
        self._seen: dict[int, tuple[int, str]] = {}

    def note(self, case: Case) -> None:
        record = case.record
        if case.status != "ok" or record.random or not record.has_exact_inputs:
            return
        if not record.outputs or not all(tensor.has_values for tensor in record.outputs.values()):
            return
        inputs = xxhash.xxh3_64_intdigest(
            encode_json([record.op, record.args, record.kwargs, record.params, record.state, record.tensors])
        )
        outputs = xxhash.xxh3_64_intdigest(encode_json([tensor.values for tensor in record.outputs.values()]))
        first_outputs, first = self._seen.setdefault(inputs, (outputs, case.id))
        if first_outputs != outputs:
            self.pairs.append((first, case.id))
