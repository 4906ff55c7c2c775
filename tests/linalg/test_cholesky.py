import random

import pytest
import torch

import gpytorch_metric as gm
from gpytorch_metric.linalg import cholesky
from gpytorch_metric.linalg.cholesky import CholeskyFactor
from gpytorch_metric.linalg.symmetric import WholeMatrix

from ..oracle import assert_close


def leading_block(matrix, size):
    return WholeMatrix(matrix[..., :size, :size])


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize("batch", [(), (2,), (2, 1)])
def test_any_way_of_growing_gives_the_dense_factor(seed, batch, device, monkeypatch):
    monkeypatch.setattr(cholesky, "panel_rows", lambda device, size: 8)
    monkeypatch.setattr(cholesky, "_CHEAP_COPY_ENTRIES", 40)
    choose = random.Random(seed)
    root = torch.randn(*batch, 60, 80, dtype=torch.float64, device=device)
    matrix, columns = root @ root.mT, torch.randn(3, 2, 2, 60, 2, dtype=torch.float64, device=device)
    factor, known, history = CholeskyFactor(torch.Size(batch)), None, []
    while factor.size < 60:
        factor = factor.extended(
            leading_block(matrix, min(60, factor.size + choose.choice([1, 1, 1, 3, 19])))
        )
        known = factor.solve(columns[..., : factor.size, :], known)
        history.append((factor, known))

    for factor, known in history:
        block, own = matrix[..., : factor.size, : factor.size], columns[..., : factor.size, :]
        assert_close(known, torch.linalg.solve_triangular(torch.linalg.cholesky(block), own, upper=False))
        assert_close(factor.solve_transposed(factor.solve(own)), block.inverse() @ own)
        assert_close(factor.log_determinant(), block.logdet())
        for span, inverse in factor.inverse_columns():
            assert_close(inverse, block.inverse()[..., : span.stop, span])


@pytest.mark.parametrize("entry", [-5.0, 0.0, torch.nan])
def test_the_first_failing_row_is_named(entry, device):
    matrix = torch.eye(500, dtype=torch.float64, device=device)
    matrix[417, 417] = entry
    with pytest.raises(gm.FactorizationError, match="row 417"):
        CholeskyFactor(torch.Size()).extended(leading_block(matrix, 500))


@pytest.mark.parametrize("threads", [2, 5, 6])
def test_one_column_is_solved_alike_in_any_number_of_streams(threads, monkeypatch):
    root = torch.randn(1350, 20, dtype=torch.float64)
    matrix, column = root @ root.mT + torch.eye(1350), torch.randn(1350, 1, dtype=torch.float64)
    factor = CholeskyFactor(torch.Size()).extended(WholeMatrix(matrix))
    monkeypatch.setattr(torch, "get_num_threads", lambda: threads)
    assert_close(matrix @ factor.solve_transposed(factor.solve(column)), column)
