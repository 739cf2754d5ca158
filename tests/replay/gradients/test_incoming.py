import pytest

import optrace
from gradient_support import gate, gate_gradients, gate_inputs, gate_kernel, with_backward
from optrace.replay.gradients.incoming import INCOMING_LAYOUTS, with_incoming_layout
from support import record


def takes_it_for_contiguous(incoming, x, weight):
    return gate_gradients(incoming.as_strided(x.shape, x.stride()), x, weight)


def overwrites_it(incoming, x, weight):
    of_x, of_weight = gate_gradients(incoming, x, weight)
    return incoming.copy_(of_x), of_weight


@pytest.mark.parametrize("reference", [gate, None])
@pytest.mark.parametrize("layout", INCOMING_LAYOUTS)
def test_a_layout_shows_a_backward_pass_that_assumes_contiguity(layout, reference, tmp_path):
    (case,) = optrace.load(with_incoming_layout(record(gate, *gate_inputs()), layout).save(tmp_path / "kept").path)
    assert optrace.check(case, gate_kernel(), ref=reference)
    verdict = optrace.check(case, with_backward(gate, takes_it_for_contiguous), ref=reference)
    assert verdict.status == ("pass" if layout == "contiguous" else "fail")


def test_overwriting_the_incoming_gradient_is_a_note_and_fails_a_case_that_names_a_layout():
    case, kernel = record(gate, *gate_inputs()), with_backward(gate, overwrites_it)
    verdict = optrace.check(case, kernel, ref=gate)
    assert verdict and "overwrote the incoming gradient of result" in verdict.notes[0]
    for reference in (gate, None):
        verdict = optrace.check(with_incoming_layout(case, "contiguous"), kernel, ref=reference)
        assert verdict.status == "fail" and "overwrote the incoming gradient of result" in verdict.reason


def test_an_unknown_layout_is_an_error_in_the_case():
    with pytest.raises(optrace.CaseError, match="not one of contiguous, transposed"):
        optrace.check(with_incoming_layout(record(gate, *gate_inputs()), "diagonal"), gate_kernel(), ref=gate)
