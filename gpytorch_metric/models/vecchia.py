"""One joint GP for large data."""

from __future__ import annotations

from typing import Any

from gpytorch.kernels import Kernel

from ..compute.host import writes_in_float64
from ..solvers.neighbours.solver import JointNeighbours
from ..solvers.neighbours.training import TrainingPoints
from .neighbour_model import NeighbourModel


class VecchiaGP(NeighbourModel):
    r"""A GP for 10^4 to 10^6 points with a joint posterior: it simulates maps, and takes ``gm.Average``.

    The latent values are put in max-min order, and each is conditioned on its most correlated predecessors,
    :math:`p(f) \approx \prod_i p(f_i \mid f_{N(i)})`. The posterior precision is then sparse: see `Katzfuss
    and Guinness (2021) <https://arxiv.org/abs/1708.06302>`__. A low-rank part, as large as is needed, sees
    what the neighbours cannot. Up to 1,000 observations, and where the data's structure makes that cheap, the
    model is the exact GP.

    >>> x, grid = gm.Sphere(2).random(2100).split([2000, 100])
    >>> kernel = ScaleKernel(gm.ChordalKernel(gm.Sphere(2), gm.Exponential()))
    >>> model = gm.VecchiaGP(x, x[:, 2] + 0.1 * torch.randn(2000), kernel, noise=0.01).eval()
    >>> model(grid).sample(torch.Size([20])).shape  # 20 maps
    torch.Size([20, 100])
    >>> model(gm.Average(grid)).stddev.shape
    torch.Size([1])

    :param x: Points ``(n, D)``, or ``None`` to start without data.
    :param y: Their targets ``(n,)``.
    :param kernel: Any pointwise kernel without batches.
    :param mean: As for ``MetricGP``: by default a learned constant; or a number, a function or a ``Trend``.
    :param noise: As for ``MetricGP``: by default a learned variance; or given ones, or a ``KnownNoise``.
    :param neighbours: The predecessors of each latent value. The work grows with their square or faster.
    :param fit_neighbours: Those of each term of the likelihood in ``fit``.
    :param fit_terms: About how many terms the first steps of ``fit`` sample. The last take all, up to a
        million points; with ``None``, at any size.
    :param distributed: Whether the ranks of ``torch.distributed`` share the work. Every rank must then hold
        the same model, make the same calls, and read the same properties of their results.
    :param window: The most observations to keep. The oldest are dropped, from ``x`` and ``y`` too.
    :param progress: Whether to show a progress bar once a prediction has taken two seconds.
    :raises ValueError: For data that ``MetricGP`` would refuse, and for batches.
    """

    checkpoint_kind = "vecchia"
    settings = ("neighbours", "fit_neighbours", "fit_terms")

    @writes_in_float64
    def __init__(
        self,
        x: Any,
        y: Any,
        kernel: Kernel,
        mean: Any = None,
        noise: Any = None,
        *,
        neighbours: int = 24,
        fit_neighbours: int = 30,
        fit_terms: int | None = 8000,
        distributed: bool = False,
        window: int | None = None,
        progress: bool = True,
    ) -> None:
        super().__init__()
        self.neighbours, self.fit_neighbours, self.fit_terms = neighbours, fit_neighbours, fit_terms
        self.distributed, self.progress = distributed, progress
        self._build(x, y, kernel, mean, noise, window)

    def _neighbours(self, training: TrainingPoints) -> JointNeighbours:
        return JointNeighbours(training, self.neighbours)
