"""Which modules an entry of `--modules` chooses."""

import pytest

import optrace

torch = pytest.importorskip("torch")

PATHS = ["", "head", "layers.1.attn", "layers.1.mlp", "layers.10.attn", "layers.10.mlp"]


@optrace.op
def visit(path):
    return None


class Leaf(torch.nn.Module):
    def __init__(self, path):
        super().__init__()
        self.path = path

    def forward(self):
        visit(self.path)


class Branch(torch.nn.ModuleDict):
    def forward(self):
        for child in self.values():
            child()


def visited(modules):
    layers = {n: Branch({part: Leaf(f"layers.{n}.{part}") for part in ("attn", "mlp")}) for n in ("1", "10")}
    model = Branch({"layers": Branch(layers), "head": Leaf("head")})
    with optrace.capture(1, modules=modules):
        model()
        visit("")
    return sorted(case.record.args[0] for case in optrace.load("."))


@pytest.mark.parametrize(
    ("modules", "expected"),
    [
        ("layers.1", ["layers.1.attn", "layers.1.mlp"]),
        ("mlp", ["layers.1.mlp", "layers.10.mlp"]),
        ("layers.1;-layers.1.attn;layers.*.mlp", ["layers.1.mlp", "layers.10.mlp"]),
        ("-layers", ["", "head"]),
        ("*", PATHS[1:]),
        (" layers[10].attn , head; ", ["head", "layers.10.attn"]),
        (["head", "layer;la*.attn"], ["head"]),
    ],
)
def test_an_entry_matches_whole_parts_anywhere_in_the_path(modules, expected):
    assert visited(modules) == expected


@pytest.mark.parametrize("modules", ["a;-", [], 3, torch.nn.ReLU()])
def test_what_names_no_module_is_refused(modules):
    with pytest.raises(optrace.UsageError, match="module"):
        optrace.capture(1, modules=modules)
