"""A mask that misses its op says which op it may mean."""

import pytest

import optrace
from support import cli, hand_written


@pytest.fixture(autouse=True)
def three_ops(own_folder):
    for op in ("aten.addmm.default", "aten.mm.default", "rms_norm"):
        hand_written(f"cases/{op}.json", op=op)


@pytest.mark.parametrize(
    ("mask", "hint"),
    [
        *(
            (mask, "did you mean aten.addmm.default?")
            for mask in ("addmm", "aten::addmm", "aten/addmm", "torch.ops.aten.addmm", "torch.addmm", "adddmm", "addm*")
        ),
        ("mm", "did you mean aten.mm.default?"),
        ("RMSNorm", "did you mean rms_norm?"),
        ("aten.mm,rms_norm", "put ';' between"),
        ("aten.mm rms_norm", "put ';' between"),
        ("conv", "the ops are aten.addmm.default, aten.mm.default, rms_norm"),
    ],
)
def test_a_mask_that_matches_nothing_gets_a_hint(mask, hint):
    with pytest.raises(ValueError, match="no case matches") as caught:
        optrace.load("cases", mask)
    assert hint in str(caught.value)


def test_one_misspelt_entry_among_others_is_an_error():
    done = cli("export", "cases", "--ops", "rms_norm;addmm", "-o", "out", status=2)
    assert "no case matches 'addmm' (did you mean aten.addmm.default?)" in done.stderr
    assert [case.op for case in optrace.load("out")] == ["rms_norm"]


def test_an_entry_for_an_op_that_the_folder_lacks_is_no_error():
    assert [case.op for case in optrace.load("cases", "aten.mm;conv;aten.relu")] == ["aten.mm.default"]
