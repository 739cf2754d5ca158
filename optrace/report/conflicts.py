"""Finding cases that conflict: their inputs are equal and their outputs are not, so no kernel can pass both."""

from typing import Any

import xxhash

from optrace.store.case import Case
from optrace.store.case_file import encode_json


class ConflictFinder:
    """Collects the conflicts among the cases that are passed to `add`. Only hashes and ids are kept in memory."""

    def __init__(self) -> None:
        self.pairs: list[tuple[str, str]] = []  # the ids of an earlier case and of a later one that conflicts with it
        # For each hash of inputs, the first case that had those inputs: the hash of its outputs, and its id.
        self._first_by_inputs: dict[int, tuple[int, str]] = {}

    def add(self, case: Case) -> None:
        """Take in a case. It conflicts if the first case that had the same inputs had other outputs."""
        if not _has_repeatable_outputs(case):
            return
        record = case.record
        # Settings such as autocast (`state`) count as inputs. Each tensor's entry includes its values, or else the hash
        # of the file that holds them.
        inputs_hash = _hash_json([record.op, record.args, record.kwargs, record.params, record.state, record.tensors])
        outputs_hash = _hash_json([tensor.values for tensor in record.outputs.values()])
        first_outputs_hash, first_id = self._first_by_inputs.setdefault(inputs_hash, (outputs_hash, case.id))
        if first_outputs_hash != outputs_hash:
            self.pairs.append((first_id, case.id))


def _has_repeatable_outputs(case: Case) -> bool:
    """Return whether the case has the values of its inputs and outputs, and its op should always give those outputs."""
    record = case.record
    # "ok" means that the recorded call returned. With exact inputs, no input value has to be made up.
    if case.status != "ok" or record.random or not record.has_exact_inputs:
        return False
    return bool(record.outputs) and all(tensor.has_values for tensor in record.outputs.values())


def _hash_json(value: Any) -> int:
    return xxhash.xxh3_64_intdigest(encode_json(value))
