import pytest
import torch

from ..oracle import SubclassGP, metric_gp


@pytest.fixture(params=["MetricGP", "subclass"])
def build(request):
    """Both of our interfaces, in evaluation mode."""
    return metric_gp if request.param == "MetricGP" else lambda x, y: SubclassGP(x, y).eval()


@pytest.fixture
def factored_rows(monkeypatch):
    """The number of rows of each matrix that is factored from now on."""
    rows = []

    def counting(original):
        def factor(matrix, *arguments, **options):
            rows.append(matrix.shape[:-1].numel())
            return original(matrix, *arguments, **options)

        return factor

    for name in ("cholesky", "cholesky_ex"):
        monkeypatch.setattr(torch.linalg, name, counting(getattr(torch.linalg, name)))
    return rows
