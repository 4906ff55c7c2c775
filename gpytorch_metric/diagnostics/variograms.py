"""The empirical semivariogram on any space, and the one that a model expects of the same pairs."""

import math
from dataclasses import dataclass, replace
from numbers import Integral, Real
from typing import Any

import numpy as np
import torch
from gpytorch.kernels import Kernel
from gpytorch.means import Mean
from gpytorch.models import GP
from torch import Tensor

from ..compute.host import reads_in_float64
from ..compute.norms import pairwise_l2
from ..compute.sizes import chunk_entries, require_memory, tile_entries
from ..inference.module_copies import snapshot
from ..inference.noise import training_noise
from ..inference.trend import standardizer
from ..inputs import as_floats, data, paired, require_whole
from ..inputs.columns import at_columns
from ..inputs.schema import Schema
from ..kernels.base import SpaceKernel
from ..kernels.theorems import parts_with_columns
from ..models.base import Model
from ..models.means import Trend, mean_for
from ..models.predictions import require_gaussian_noise
from ..solvers.neighbours.ordering import scattered
from ..spaces import Euclidean, Space, as_space
from ..spaces.base import point_set
from .process import as_points, observed_values

# The points that show the extent of the data, and the share of pairs that are close enough to count.
_PILOT_POINTS = 512
# The model's semivariance varies little within a bin, so this many pairs of each give its mean.
_MODEL_PAIRS = 2000


@dataclass(frozen=True, eq=False)
class Variogram:
    """One entry for each bin of distances that holds a pair of points."""

    #: ``(bins,)``, the mean distance of the bin's pairs.
    distance: Tensor
    #: ``(bins,)``, half the mean squared difference of their residuals.
    semivariance: Tensor
    #: ``(bins,)``, the number of pairs that were used.
    pairs: Tensor
    #: ``(bins,)``, what the model's kernel and noise expect of that semivariance; ``None`` without a model.
    expected: Tensor | None
    #: The variance of all residuals, at which the semivariance levels off if the range is short.
    variance: float


@torch.no_grad()
@reads_in_float64
def variogram(
    source: Any,
    x: Any = None,
    y: Any = None,
    *,
    mean: Any = None,
    space: Any = None,
    bins: Any = 15,
    max_distance: float | None = None,
    max_pairs: int = 2_000_000,
) -> Variogram:
    r"""Matheron's estimate of the semivariogram, :math:`\gamma(h) = \frac12 E (r_i - r_j)^2` at distance h.

    The residuals ``r`` are the targets less the mean; a ``Trend`` is fitted by least squares.

    >>> earth = gm.Sphere(2, radius=6371.0)
    >>> x = earth.random(300)
    >>> gm.diagnostics.variogram(earth, x, x[:, 2], bins=6, max_distance=3000).semivariance.shape
    torch.Size([6])

    :param source: A space, or a model with one output that holds its data.
    :param x: With a space, its points ``(n, D)``.
    :param y: With a space, the targets ``(n,)``.
    :param mean: A ``Trend``, a function of the points or a GPyTorch mean, in place of the model's own.
    :param space: If the model's kernel reads several spaces, the one to measure. The kernel of a chordal
        space is measured along its manifold.
    :param bins: The number of equal bins up to ``max_distance``, or their rising edges.
    :param max_distance: By default, half of the largest distance among some of the points.
    :param max_pairs: About the most pairs to use. Beyond that they are sampled, alike at every call.
    :return: A :class:`Variogram`.
    :raises ValueError: If no pair of points falls into a bin.
    :raises TypeError: For a space without ``x`` and ``y``, or a model with them.
    """
    require_whole(max_pairs, "max_pairs")
    if isinstance(source, GP):
        if x is not None or y is not None:
            raise TypeError("A model brings its own data. For other data, pass a space with x and y.")
        (x, y, present), names = (
            _data_of(source),
            source.column_names() if isinstance(source, Model) else Schema(),
        )
        space, columns = _measured_space(source.covar_module, space, x.shape[-1])
        mean = source.mean_module if mean is None else mean
    else:
        if x is None or y is None or space is not None:
            raise TypeError("Pass a space with points x and targets y, or else a model alone.")
        space, columns = as_space(source), None
        x, y, _ = paired(x, y)
        names, x = Schema.of(x), as_points(x, space, "x")
        y = data.as_targets(y, x)
        present = _present(x, y)
    x, y = x[present], y[present]
    residuals = _residuals(x, y, mean, names)
    points = space.prepare(at_columns(x, columns).double())
    order = scattered(len(x), x.device)
    pilot = points[order[:_PILOT_POINTS]]
    edges = _edges(bins, max_distance, space.prepared_pairwise(pilot, pilot))
    pairs, distances = _close_pairs(space, points, order, edges[-1].item(), max_pairs)
    # The last bin includes its upper edge, and the first its lower one.
    places = torch.bucketize(distances, edges[1:-1], right=True).where(distances >= edges[0], -1)
    members = [
        in_bin for place in range(len(edges) - 1) if len(in_bin := (places == place).nonzero().squeeze(-1))
    ]
    if not members:
        raise ValueError(
            f"No two points are {edges[0]:g} to {edges[-1]:g} apart. Pass other bins or max_distance."
        )
    halves = (residuals[pairs[:, 0]] - residuals[pairs[:, 1]]).square() / 2
    samples = [pairs[in_bin[:: math.ceil(len(in_bin) / _MODEL_PAIRS)]] for in_bin in members]
    return Variogram(
        torch.stack([distances[in_bin].mean() for in_bin in members]),
        torch.stack([halves[in_bin].mean() for in_bin in members]),
        torch.tensor(list(map(len, members)), device=x.device),
        _expected(source, x, present, samples, [pairs[in_bin] for in_bin in members])
        if isinstance(source, GP)
        else None,
        residuals.var().item(),
    )


def _present(x: Tensor, y: Tensor) -> Tensor:
    if x.dim() != 2 or y.dim() != 1:
        raise ValueError("A variogram is of one output at one set of points. Pass no batches or tasks.")
    present = ~y.isnan()
    if present.sum() < 2:
        raise ValueError("A variogram needs at least two observations.")
    return present


def _data_of(model: GP) -> tuple[Tensor, Tensor, Tensor]:
    """The points, the targets, and which of those are not missing."""
    inputs = getattr(model, "train_inputs", None)
    if not (inputs and hasattr(model, "covar_module") and hasattr(model, "mean_module")):
        raise ValueError(
            "This model does not keep its data, a mean_module and a covar_module. Pass a space with x and y."
        )
    require_gaussian_noise(model, "Pass a space with x and y.")
    values = model.train_targets.where(observed_values(model), torch.nan)
    return inputs[0], values, _present(inputs[0], values)


def _measured_space(kernel: Kernel, wanted: Any, width: int) -> tuple[Space, list[int] | None]:
    """The space whose distance is binned, and its columns of the points."""
    found: list[tuple[Space, list[int] | None]] = []
    for part, columns in parts_with_columns(kernel):
        if part.has_lengthscale:
            candidate = (
                point_set(part.space)
                if isinstance(part, SpaceKernel)
                else Euclidean(len(columns or range(width)))
            )
            found += [(candidate, columns)] if (candidate, columns) not in found else []
    if wanted is not None:
        wanted = as_space(wanted)
        return wanted, next((columns for candidate, columns in found if candidate == point_set(wanted)), None)
    if len(found) != 1:
        raise ValueError(
            f"The kernel reads the spaces {[space for space, _ in found]}. Pass the one to measure as space=."
        )
    return found[0]


def _residuals(x: Tensor, y: Tensor, mean: Any, names: Schema) -> Tensor:
    module: Mean = mean_for(0.0 if mean is None else mean)
    if not isinstance(module, Trend):
        return y.double() - snapshot(module, torch.float64)[0](x.double()).to(y.device)
    factors = tuple(module.with_columns(names).factors())
    features = module.with_columns(replace(names, factors=factors).seen_in(x)).features(x)
    basis = features @ standardizer(features, module.names(features.shape[-1]))
    rest = y.double() - module.known_part(x)
    centred = rest - rest.mean()
    return centred - basis @ (centred @ basis)


def _edges(bins: Any, max_distance: float | None, pilot: Tensor) -> Tensor:
    if not isinstance(bins, Integral):
        edges = as_floats(bins, "bins").to(pilot)
        if edges.dim() != 1 or len(edges) < 2 or not (edges.diff() > 0).all() or max_distance is not None:
            raise ValueError("bins must be a number of bins, or rising edges without a max_distance.")
        return edges
    require_whole(bins, "bins")
    if max_distance is None:
        finite = pilot[pilot.isfinite() & (pilot > 0)]
        # On a small graph, half of the largest distance may be less than an edge.
        max_distance = max(finite.max().item() / 2, finite.min().item()) if len(finite) else 1.0
    elif not isinstance(max_distance, Real) or not 0 < max_distance < math.inf:
        raise ValueError(f"max_distance must be a positive, finite number, not {max_distance!r}.")
    return torch.linspace(0, max_distance, int(bins) + 1, dtype=pilot.dtype, device=pilot.device)


def _close_pairs(
    space: Space, points: Tensor, order: Tensor, reach: float, most: int
) -> tuple[Tensor, Tensor]:
    """Rows ``(P, 2)`` and distances of the pairs within ``reach``, each sampled with about equal chance."""
    require_memory(8 * min(most, len(points) ** 2 / 2), points, "The variogram", "Pass a smaller max_pairs.")
    metric = space.search_metric()
    if metric is None or metric.distance is not pairwise_l2 or metric.is_root:
        rows = order[: math.isqrt(2 * most) + 1]
        chosen = points[rows]
        parts = chosen.split(max(tile_entries(chosen.device) // len(chosen), 1))
        matrix = torch.cat([space.prepared_pairwise(part, chosen) for part in parts])
        places = (matrix <= reach).triu(1).nonzero()
        return rows[places], matrix[places.unbind(-1)]
    coordinates = (points if metric.embed is None else metric.embed(points))[order].cpu().numpy()
    pairs = order[torch.from_numpy(_pairs_in_groups(coordinates, reach, most)).to(order.device)]
    parts = pairs.split(max(chunk_entries(pairs.device) // (8 * points.shape[-1]), 1))
    distances = torch.cat([space.prepared_distance(points[part[:, 0]], points[part[:, 1]]) for part in parts])
    close = distances <= reach
    return pairs[close], distances[close]


def _pairs_in_groups(shuffled: np.ndarray, reach: float, most: int) -> np.ndarray:
    """The close pairs within each of so many random groups that about ``most`` remain. Every point counts."""
    from scipy.spatial import KDTree

    size, pilot = len(shuffled), shuffled[: 4 * _PILOT_POINTS]
    # Rounding must not lose a pair that lies on the last edge.
    reach *= 1 + 1e-9
    share = (len(KDTree(pilot).query_pairs(reach, output_type="ndarray")) + 1) / math.comb(len(pilot), 2)
    groups = min(math.ceil(min(share, 1) * math.comb(size, 2) / most), size // 2)
    return np.concatenate(
        [
            KDTree(shuffled[rows]).query_pairs(reach, output_type="ndarray") + rows[0]
            for rows in np.array_split(np.arange(size), groups)
        ]
    )


def _expected(model: GP, x: Tensor, present: Tensor, samples: list[Tensor], pairs: list[Tensor]) -> Tensor:
    """For each bin, the kernel's semivariance on a sample of its pairs, plus the noise of all of them."""
    kernel = snapshot(model.covar_module, torch.float64)[0]
    stored = isinstance(model, Model)
    noise = model.noise_of_observations() if stored else training_noise(model.likelihood, model.train_inputs)
    noise = noise.double()[present]
    found = []
    for sample, in_bin in zip(samples, pairs, strict=True):
        blocks = kernel(x[sample].double()).to_dense()
        found.append(
            ((blocks[:, 0, 0] + blocks[:, 1, 1]) / 2 - blocks[:, 0, 1]).mean() + noise[in_bin].mean()
        )
    return torch.stack(found)
