"""A case as an mlu-ops prototxt, with a note for each thing that the format cannot express."""

import re
from collections.abc import Iterator
from pathlib import Path

import msgspec

from optrace.formats.prototxt import schema, syntax
from optrace.formats.prototxt.call import FlatCall
from optrace.formats.prototxt.criteria import expressible, metrics_of, write_thresholds
from optrace.formats.prototxt.params import is_name, write_field
from optrace.formats.prototxt.schema import Remarks
from optrace.formats.prototxt.write_tensor import TensorWriter
from optrace.model.errors import CaseError, Unsupported
from optrace.model.record import Node, Tensor
from optrace.store.case import Case
from optrace.store.files import digest, safe_name, write_atomically
from optrace.store.values import Encoding

_ABSENT = [f'id: "{schema.ABSENT}"', "shape {", "  dims: 0", "}", "layout: LAYOUT_ARRAY", "dtype: DTYPE_FLOAT"]


def write_prototxt(case: Case, root: Path, encoding: Encoding = "auto") -> tuple[Path, list[str]]:
    """Write the case and its value files to `root/<op>/`. Returns its path, and the notes."""
    try:
        with case.errors_as_unreadable():
            writer = _Writer(case, encoding)
            body = list(writer.lines())
    except Unsupported as reason:
        raise CaseError(f"{case.path}: cannot be written as a prototxt: {reason}") from reason
    comments = [f"# {' '.join(note.split())}" for note in writer.notes]
    text, folder = "\n".join([*comments, *body, ""]).encode(), root / safe_name(case.op)
    for name, data in writer.tensors.files.items():
        write_atomically(str(folder / name), data)
    path = folder / f"{safe_name(case.id)}.prototxt"
    if path.exists() and path.read_bytes() != text:
        path = path.with_stem(f"{path.stem}_{digest(text)[:16]}")
    write_atomically(str(path), text)
    return path, writer.notes


class _Writer:
    def __init__(self, case: Case, encoding: Encoding) -> None:
        self._record = record = case.record
        self.notes: list[str] = []
        self._remarks = msgspec.convert(record.meta.get(schema.META_KEY, {}), Remarks)
        self._call = FlatCall(record, self._note)
        self.tensors = TensorWriter(case, self._remarks, encoding, self._note)
        is_judged = not (record.random or record.uninitialised)
        self._criteria = {
            name: expressible(self._own_criteria(name, tensor), tensor, self._note)
            for name, tensor in self._call.outputs.items()
            if is_judged and tensor.role != "scratch" and record.tensors.get(name, tensor).role != "scratch"
        }
        # The runner wants criteria even where nothing is judged.
        every = list(self._criteria.values()) or [expressible(record.criteria, Tensor("bool"), self._note)]
        self._metrics = metrics_of(every)
        has_own = any(tensor.criteria for tensor in self._call.outputs.values())
        self._common = None if has_own or any(criteria != every[0] for criteria in every) else every[0]

    def _note(self, text: str) -> None:
        if text not in self.notes:
            self.notes.append(text)

    def _own_criteria(self, name: str, tensor: Tensor) -> dict[str, float]:
        return tensor.criteria or self._record.tensors.get(name, tensor).criteria or self._record.criteria

    def lines(self) -> Iterator[str]:
        yield f"op_name: {syntax.quoted(self._record.op)}"
        yield from _fields(self._remarks.node, schema.NODE_REMARKS)
        for name in self._call.inputs:
            lines = self.tensors.lines(name, self._record.tensors[name], True) if name else _ABSENT
            yield from syntax.block("input", lines)
        outputs = [self._output(name, tensor) for name, tensor in self._call.outputs.items()]
        for place in self._remarks.absent_outputs:
            outputs.insert(place, _ABSENT)
        for lines in outputs:
            yield from syntax.block("output", lines)
        for block, lines in self._param_blocks().items():
            yield from syntax.block(block, lines)
        yield from self._evaluation()

    def _output(self, name: str, tensor: Tensor) -> list[str]:
        lines = self.tensors.lines(name, tensor, False)
        if self._common is None:
            own = write_thresholds("evaluation_threshold", self._metrics, self._criteria.get(name, {}))
            lines += syntax.block("thresholds", own)
        return lines if name in self._criteria else [*lines, "threshold_use: 0"]

    def _param_blocks(self) -> dict[str, list[str]]:
        params, blocks = dict(self._call.params), dict[str, list[str]]()
        for block, names in self._remarks.blocks.items():
            if is_name(block) and block.endswith("_param") and block != "test_param":
                blocks[block] = [line for name in names for line in params.pop(name, ())]
        if params:
            block = re.sub(r"^(?=\d|test$|handle$)", "op_", re.sub(r"\W", "_", self._record.op, flags=re.ASCII))
            blocks.setdefault(f"{block}_param", []).extend(line for lines in params.values() for line in lines)
            self._note(f"mlu-ops' own runner reads {block}_param only if its schema has these fields")
        for key, value in self._record.meta.items():
            if key == "round_mode" and key not in self._call.params and (mode := _round_mode(value)):
                blocks.setdefault("handle_param", []).append(f"round_mode: ROUND_{mode}")
            elif key != schema.META_KEY:
                self._note(f"the meta entry {key} is left out")
        return blocks

    def _evaluation(self) -> Iterator[str]:
        """`test_param` would hide the outputs' own thresholds from the runner, so it is one or the other."""
        remarks = _fields(self._remarks.test_param, schema.TEST_REMARKS)
        if self._common is None:
            yield f"device: {self._baseline()}"
            yield from (f"evaluation_criterion: {metric.upper()}" for metric in self._metrics)
            yield from syntax.block("test_param", remarks) if remarks else ()
        else:
            lines = [f"error_func: {metric.upper()}" for metric in self._metrics]
            lines += write_thresholds("error_threshold", self._metrics, self._common)
            yield from syntax.block("test_param", [*lines, *remarks, f"baseline_device: {self._baseline()}"])

    def _baseline(self) -> str:
        """Under any baseline but CPU, the stored outputs are the expected values."""
        record, outputs = self._record, self._call.outputs
        is_stored = any(tensor.has_values for tensor in outputs.values())
        is_expected = is_stored and record.has_exact_inputs and not (record.outcome and record.outcome.ignored)
        own = schema.device(self._remarks.baseline)
        return "GPU" if own == "CPU" and is_expected else own


def _fields(nodes: dict[str, Node], known: tuple[str, ...]) -> list[str]:
    return [line for name in known if name in nodes for line in write_field(name, nodes[name])]


def _round_mode(value: object) -> str | None:
    try:
        return schema.round_mode(str(value))
    except ValueError:
        return None
