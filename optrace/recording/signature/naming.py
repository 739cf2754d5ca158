"""Giving a call's tensors their names, groups and hints. This runs once for each signature."""

from collections.abc import Sequence
from typing import Any

from msgspec.structs import replace

from optrace.model.descriptor import Quantisation
from optrace.model.distributions import Gaussian, Uniform
from optrace.model.dtypes import DTYPES
from optrace.model.op import Arg, Hints, Op
from optrace.model.record import Node, Tensor
from optrace.recording.signature.aliasing import Aliasing
from optrace.recording.summary import tally
from optrace.runtime.flatten import Key, to_node
from optrace.runtime.tensor_set import BUFFER_SUFFIX

_NO_HINT = Arg()


class Namer:
    """Names tensors after their paths, in the order of the walk. One that occurs twice keeps its first name."""

    def __init__(
        self, op: Op, hints: Hints, described: Sequence[Tensor], aliasing: Aliasing, inputs: "Namer | None"
    ) -> None:
        self.op, self.hints = op, hints
        self._described = described
        self._links = {link.tensor: link for link in aliasing}
        self.names: list[str] = list(inputs.names) if inputs else []  # one for each occurrence
        self.picks: dict[str, int] = {}  # the first occurrence of each tensor that is named here
        self._tensors: dict[str, Tensor] = dict(inputs._tensors) if inputs else {}

    def node(self, key: Key, parameter: str) -> Node:
        return to_node(key, parameter, lambda path: self._name(path, parameter))

    def _name(self, path: str, parameter: str) -> str:
        index = len(self.names)
        hint = self.hints.get(path) or self.hints.get(parameter) or _NO_HINT
        tensor = _hinted(self._described[index], hint, path, self.op)
        if (link := self._links.get(index)) and link.distance is None:
            name = self.names[link.to]
            if name in self.picks and self._tensors[name].role != tensor.role:
                writes = {self._tensors[name].role, tensor.role} & {"out", "inout", "scratch"}
                self._tensors[name] = replace(self._tensors[name], role="inout" if writes else None)
        else:
            name = path
            while name in self._tensors:
                name += "'"
            self.picks[name], self._tensors[name] = index, tensor
        self.names.append(name)
        return name

    def tensors(self) -> dict[str, Tensor]:
        """Those named here, each in its place in its group."""
        for name, index in self.picks.items():
            if (link := self._links.get(index)) and link.distance is not None:
                leader = self._tensors[self.names[link.to]]
                group, offset = leader.group or self.names[link.to], leader.offset + link.distance
                self._tensors[name] = replace(self._tensors[name], group=group, offset=offset)
        return {name: self._tensors[name] for name in self.picks}


def _hinted(tensor: Tensor, hint: Arg, path: str, op: Op) -> Tensor:
    facts: dict[str, Any] = {}
    if hint is not _NO_HINT:
        fits = hint.layout == "ARRAY" or len(hint.layout) == len(tensor.shape)
        if not fits:
            tally.warn_once(f"{op.name}: {path} has {len(tensor.shape)} axes, so its layout is not {hint.layout}")
        quantisation = Quantisation(hint.position, hint.scale, hint.offset)
        facts = {
            "role": hint.role,
            "real": hint.real,
            "layout": hint.layout if fits else "ARRAY",
            "onchip_dtype": hint.onchip_dtype,
            "quantisation": None if quantisation == Quantisation() else quantisation,
            "distribution": Uniform(*hint.range) if hint.range else hint.gaussian and Gaussian(*hint.gaussian),
        }
    if op.real_integers and not DTYPES[tensor.dtype].inexact:
        facts["real"] = True
    if path.endswith(BUFFER_SUFFIX):
        facts["role"] = "scratch"  # a tensor set is judged member by member
    return replace(tensor, **facts) if facts else tensor
