import pytest

from pairing_support import first_cause, record_blocks


@pytest.mark.parametrize("names", ["{1}", "block{}_{}"])
@pytest.mark.parametrize("tapped", [["out"], ["norm", "out"], ["branch", "out"]])
@pytest.mark.parametrize("layers", [[0], [0, 1, 2, 3], [1]])
def test_a_dropped_residual_is_found_in_its_layer(names, tapped, layers):
    record_blocks("a", "layers.{}.{}", ["norm", "branch", "out"])
    record_blocks("b", names, tapped, without_residual=layers)
    assert first_cause() == f"layers.{layers[0]}.out"


def test_a_tap_of_the_branch_is_not_taken_for_a_result_without_its_residual():
    record_blocks("a", "layers.{}.{}", ["norm", "branch", "out"])
    record_blocks("b", "{1}", ["norm", "branch"], wrong_norm=1)
    assert first_cause().startswith("layers.1.")
