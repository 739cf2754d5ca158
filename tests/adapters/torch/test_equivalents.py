"""What ATen's ops leave free is not held against a kernel. What they promise is."""

import pytest

import optrace
from optrace import check

torch = pytest.importorskip("torch")


def case_of(function, op):
    with optrace.capture(2, hooks=["torch"], ops=op):
        function()
    (case,) = optrace.load()
    return case


def normal(*shape, dtype=None):
    return torch.randn(shape, dtype=dtype, generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize("dtype", [torch.float32, torch.complex64])
def test_eigenvectors_may_have_any_sign_or_phase(dtype):
    def eigh(change):
        def kernel(a, *_, **__):
            values, vectors = torch.linalg.eigh(a)
            return values, change(vectors)

        return kernel

    a = normal(2, 6, 6, dtype=dtype)
    case = case_of(lambda: torch.linalg.eigh(a + a.mH), "aten._linalg_eigh")
    assert check(case, eigh(lambda vectors: vectors * vectors[:, -1:].sgn()))
    assert check(case, eigh(lambda vectors: vectors * vectors[:, :, :1].sgn())).status == "fail"
    assert check(case, eigh(lambda vectors: vectors * 1.01)).status == "fail"


@pytest.mark.parametrize(
    ("function", "op"), [(torch.linalg.svd, "aten._linalg_svd"), (torch.linalg.qr, "aten.linalg_qr")]
)
def test_two_factors_may_change_their_signs_only_together(function, op):
    def with_signs(left_sign, right_sign):
        def kernel(a, *_, **__):
            left, *middle, right = function(a)
            return left * left_sign, *middle, right * right_sign

        return kernel

    case = case_of(lambda: function(normal(6, 4)), op)
    assert check(case, with_signs(-1, -1))
    assert check(case, with_signs(-1, 1)).status == "fail"


@pytest.mark.parametrize("is_sorted", [False, True])
def test_topk_may_have_any_order_only_if_it_is_not_sorted(is_sorted):
    case = case_of(lambda: normal(4, 50).topk(5, sorted=is_sorted), "aten.topk")
    assert check(case, lambda x, k, *_: [part.flip(-1) for part in x.topk(k)]).passed != is_sorted


def test_a_max_pool_may_pick_any_of_the_largest_in_its_window():
    def last_of_the_largest(x, *_):
        values, indices = torch.nn.functional.max_pool2d(x.flip(-1, -2), 2, return_indices=True)
        return values.flip(-1, -2), 63 - indices.flip(-1, -2)

    def any_zero_of_the_plane(x, *_):
        values, indices = torch.nn.functional.max_pool2d(x, 2, return_indices=True)
        return values, torch.where(values == 0, x.flatten(2).argmin(2)[..., None, None], indices)

    x = (normal(1, 3, 8, 8) - 1).relu()
    case = case_of(lambda: torch.nn.functional.max_pool2d(x, 2, return_indices=True), "aten.max_pool2d_with_indices")
    assert check(case, last_of_the_largest)
    assert check(case, any_zero_of_the_plane).status == "fail"


def test_a_clone_that_returns_its_input_fails():
    case = case_of(normal(4, 5).clone, "aten.clone")
    assert check(case, lambda x: x + 0)
    assert "promises a new tensor" in check(case, lambda x: x).reason
    assert check(case, lambda x: x.view(4, 5)).status == "fail"


@pytest.mark.parametrize(
    ("call", "op", "wrong"),
    [
        (lambda: torch.randn(100, 100), "aten.randn", lambda size, **_: torch.full(size, torch.nan)),
        (lambda: torch.empty(5000).bernoulli_(0.3), "aten.bernoulli_", lambda x, *_, **__: x.fill_(7)),
        (
            lambda: torch.native_dropout(normal(100, 100), 0.5, True),
            "aten.native_dropout",
            lambda x, p, train: torch.native_dropout(x, 0.4, train),
        ),
    ],
)
def test_a_random_op_is_judged_by_its_distribution(call, op, wrong):
    torch.manual_seed(0)
    case = case_of(call, op)
    assert (check(case).status, check(case, wrong).status) == ("ran", "fail")


def rank_four(rows, columns):
    return normal(rows, 4) @ normal(4, columns)


def with_rows_reversed(factor, change=lambda left: left):
    """Return a right kernel that finds other bases than PyTorch does, because it meets the rows in another order."""

    def kernel(a, *_, **__):
        left, *others = factor(a.flip(-2))
        return change(left.flip(-2)), *others

    return kernel


FACTORISATIONS = {"aten._linalg_svd": torch.linalg.svd, "aten.linalg_qr": lambda a: torch.linalg.qr(a, "complete")}


@pytest.mark.parametrize("op", FACTORISATIONS)
@pytest.mark.parametrize("matrix", [normal(30, 10), rank_four(30, 10)], ids=["full rank", "low rank"])
def test_vectors_that_only_complete_a_basis_may_be_any_that_do(op, matrix):
    factor = FACTORISATIONS[op]
    case = case_of(lambda: factor(matrix), op)
    assert check(case, with_rows_reversed(factor))
    for change in (
        lambda left: left * (torch.arange(30) < 29),
        lambda left: left.roll(1, -1),
        lambda left: left.half().float(),
    ):
        assert check(case, with_rows_reversed(factor, change)).status == "fail"


def test_eigenvectors_of_equal_eigenvalues_may_be_any_basis_of_their_space():
    def eigh(order):
        def kernel(a, *_, **__):
            values, vectors = torch.linalg.eigh(a.flip(0, 1))
            return values, vectors.flip(0)[:, order]

        return kernel

    covariance = rank_four(20, 16).T @ rank_four(20, 16)
    case = case_of(lambda: torch.linalg.eigh(covariance), "aten._linalg_eigh")
    assert check(case, eigh(list(range(16))))
    assert check(case, eigh([*range(14), 15, 14])).status == "fail"
    assert check(case, eigh([0, 0, *range(2, 16)])).status == "fail"


def test_a_large_eigenvalue_does_not_hide_wrong_vectors_of_small_ones():
    case = case_of(lambda: torch.linalg.eigh(torch.tensor([1e5, 1, 2, 3]).diag()), "aten._linalg_eigh")

    def swapped(a, *_, **__):
        values, vectors = torch.linalg.eigh(a)
        return values, vectors[:, [1, 0, 2, 3]]

    assert check(case, swapped).status == "fail"


def test_huge_values_do_not_hide_the_factors_of_another_matrix():
    case = case_of(lambda: torch.linalg.qr(1e160 * normal(8, 5, dtype=torch.float64)), "aten.linalg_qr")
    assert check(case, lambda a, *_: torch.linalg.qr(a.flip(0))).status == "fail"


def test_the_triangular_factor_alone_may_have_any_sign_in_each_row():
    def with_signs(signs):
        return lambda a, mode: (torch.empty(0), torch.linalg.qr(a, mode).R * signs)

    case = case_of(lambda: torch.linalg.qr(normal(6, 3), "r"), "aten.linalg_qr")
    assert check(case, with_signs(torch.tensor([[1], [-1], [1]])))
    assert check(case, with_signs(torch.tensor([1, -1, 1]))).status == "fail"
