"""Sparse factors against dense linear algebra."""

import numpy as np
import pytest
import torch
from scipy import sparse

from gpytorch_metric.linalg.cholesky import FactorizationError
from gpytorch_metric.linalg.sparse import pattern as sparse_pattern
from gpytorch_metric.linalg.sparse.autograd import FactoredMatrix
from gpytorch_metric.linalg.sparse.factor import SparseFactor
from gpytorch_metric.linalg.sparse.pattern import SparsePattern


def path(size):
    return sparse.diags_array([1.0, 1.0], offsets=[-1, 1], shape=(size, size))


GRAPHS = {
    "one node": sparse.csr_array((1, 1)),
    "no edges": sparse.csr_array((70, 70)),
    "path": path(300),
    "star": sparse.coo_array((np.ones(199), (np.zeros(199, int), np.arange(1, 200))), (200, 200)),
    "grid": sparse.kronsum(path(21), path(19)),
    "pieces": sparse.block_diag([sparse.kronsum(path(13), path(13)), path(3), sparse.csr_array((9, 9))] * 2),
    "random": sparse.coo_array(np.random.default_rng(0).random((300, 300)) < 0.01),
    "complete": sparse.coo_array(np.ones((300, 300))),
}


def shifted_laplacian(graph, shift):
    weights = sparse.triu(graph, 1, "csr").astype(float)
    weights.data *= np.random.default_rng(1).uniform(0.1, 10, weights.nnz)
    weights = sparse.csr_array(weights + weights.T)
    return sparse.coo_array(sparse.diags_array(weights.sum(1) + shift) - weights)


@pytest.mark.parametrize(("shift", "dissect"), [(0.1, False), (0.1, True), (0.1j, False), (1e40, False)])
@pytest.mark.parametrize("name", GRAPHS)
def test_everything_matches_the_dense_inverse(name, shift, dissect, monkeypatch):
    if dissect:
        order = sparse_pattern.minimum_degree
        monkeypatch.setattr(
            sparse_pattern,
            "minimum_degree",
            lambda graph: sparse_pattern.nested_dissection(graph, order(graph)),
        )
    matrix, rng = shifted_laplacian(GRAPHS[name], shift), np.random.default_rng(2)
    factor, size = SparseFactor(matrix), matrix.shape[0]
    inverse = np.linalg.inv(matrix.toarray())
    rhs, rows, columns = rng.normal(size=(size, 2, 3)), rng.integers(size, size=9), rng.integers(size, size=4)
    for found, expected in (
        (factor.solve(rhs), np.tensordot(inverse, rhs, 1)),
        (factor.inverse_block(rows, columns), inverse[rows][:, columns]),
        (factor.inverse_among(rows), inverse[rows][:, rows]),
        (factor.selected_inverse(*matrix.coords), inverse[matrix.coords]),
        (factor.selected_inverse(rows, rows), inverse[rows, rows]),
        ((root := factor.sample(np.eye(size))) @ root.T, inverse),
    ):
        np.testing.assert_allclose(found, expected, atol=1e-10 * abs(inverse).max())
    assert factor.log_determinant == pytest.approx(np.linalg.slogdet(matrix.toarray())[1], rel=1e-11)


def test_what_cannot_be_done_is_refused():
    for shift in (-0.5, np.nan):
        with pytest.raises(FactorizationError, match="singular or indefinite"):
            SparseFactor(shifted_laplacian(GRAPHS["grid"], shift))
    with pytest.raises(ValueError, match="outside the pattern"):
        SparseFactor(shifted_laplacian(GRAPHS["grid"], 1)).selected_inverse(
            np.arange(399), np.zeros(399, int)
        )


def test_gradients_match_dense_autograd(device):
    matrix = shifted_laplacian(sparse.kronsum(path(9), path(8)), 0.3)
    pattern, (rows, columns) = SparsePattern(matrix), matrix.coords
    scales = torch.linspace(1, 2, 72, dtype=torch.float64, device=device).requires_grad_()
    rhs = torch.randn(72, 2, dtype=torch.float64, device=device).requires_grad_()
    dense = torch.tensor(matrix.toarray(), device=device) * scales.outer(scales)
    factored = FactoredMatrix(rows, columns, dense[rows.tolist(), columns.tolist()], pattern)
    pairs = rows[::7], columns[::7]
    for found, expected in (
        (factored.log_determinant(), dense.logdet()),
        (factored.solve(rhs, dense.matmul), torch.linalg.solve(dense, rhs)),
        (factored.selected_inverse(*pairs), dense.inverse()[pairs[0].tolist(), pairs[1].tolist()]),
    ):
        torch.testing.assert_close(found, expected)
        weights = torch.randn_like(found)
        torch.testing.assert_close(
            *(
                torch.autograd.grad(each, (scales, rhs), weights, retain_graph=True, materialize_grads=True)
                for each in (found, expected)
            )
        )
