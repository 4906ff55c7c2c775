"""Convergence, definiteness and calibration, as curves."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from gpytorch.models import GP

from ..diagnostics import Study
from ..diagnostics.process import as_points, values_on
from ..diagnostics.rkhs import require_kernel
from ..diagnostics.study import CONVERGING
from ..inference.noise import require_variances
from ..inputs import paired
from ..kernels.counterexamples import LENGTHSCALE_FACTORS, KernelUnderTest
from ..models.predictions import predict, require_gaussian_noise
from .canvas import array, axes, legend

_NAMES = {
    "sup_variance": "sup variance",
    "l2_error": "L2 error",
    "sup_error": "sup error",
    "coverage": "coverage",
}
_RANDOM_POINTS, _SCANNED_LENGTHSCALES = 200, 40


def convergence(
    studies: Study | Mapping[Any, Study],
    quantities: str | Sequence[str] = CONVERGING,
    *,
    ax: Any = None,
    title: str | None = None,
) -> Any:
    """Each curve's mean over the runs, their range, and the fitted rate, on logarithmic axes.

    :param studies: One study, or several by name.
    :param quantities: The names of the curves to draw.
    :param ax: The axes to draw on; by default those of a new figure.
    :param title: The text above the picture.
    :return: The axes.
    :raises TypeError: If ``studies`` are not results of ``convergence_study``.
    :raises ValueError: For an unknown quantity.
    """
    named = {"": studies} if isinstance(studies, Study) else studies
    if not isinstance(named, Mapping) or not all(isinstance(study, Study) for study in named.values()):
        raise TypeError("Pass the result of convergence_study, or a dictionary of such results by name.")
    quantities = (quantities,) if isinstance(quantities, str) else tuple(quantities)
    if not named or not quantities or not set(quantities) <= set(_NAMES):
        raise ValueError(f"Pass at least one study, and quantities among {list(_NAMES)}, not {quantities}.")
    ax, handles = axes(ax, title), []
    for name, study in named.items():
        counts = array(study.counts)
        rates = study.rates() if len(counts) > 1 else {}
        for quantity in quantities:
            runs = array(getattr(study, quantity))
            parts = [str(name), _NAMES[quantity] if len(quantities) > 1 or name == "" else ""]
            # Adding zero turns -0.0 into 0.0.
            parts.append(f"slope {round(rates[quantity], 2) + 0.0:.2f}" if quantity in rates else "")
            (line,) = ax.plot(
                counts, runs.mean(0), "-" if rates else "o", label=", ".join(filter(None, parts))
            )
            ax.fill_between(counts, runs.min(0), runs.max(0), color=line.get_color(), alpha=0.2, linewidth=0)
            handles.append(line)
    ax.set(xscale="log", yscale="linear" if quantities == ("coverage",) else "log", xlabel="observations")
    ax.set(xmargin=0, ylabel=_NAMES[quantities[0]] if len(quantities) == 1 else "")
    legend(ax, handles)
    return ax


@torch.no_grad()
def smallest_eigenvalue(
    kernel: Any,
    points: Any = None,
    lengthscales: Any = None,
    *,
    ax: Any = None,
    title: str | None = None,
    label: str | None = None,
) -> Any:
    """The Gram matrix's smallest eigenvalue against the lengthscale. Crosses refute the kernel.

    :param kernel: Any GPyTorch kernel with a lengthscale.
    :param points: By default, random points of the kernel's space.
    :param lengthscales: By default a wide range about the median distance. Where the kernel has several,
        these are for the first, and the others keep their ratios to it. The kernel is left as it is.
    :param ax: The axes to draw on; by default those of a new figure.
    :param title: The text above the picture.
    :param label: The curve's name in the legend.
    :return: The axes.
    :raises ValueError: If the kernel has no lengthscale, or there are no points.
    """
    require_kernel(kernel)
    subject = KernelUnderTest(kernel)
    x = subject.random_points(_RANDOM_POINTS) if points is None else as_points(points, kernel)
    if x is None or not subject.scaled:
        raise ValueError("Pass a kernel with a lengthscale, and points= unless its space has random ones.")
    subject.precision, x = torch.finfo(x.dtype).eps, x.double()
    if lengthscales is None:
        typical = float(subject.typical_lengthscales(x)[0].mean())
        lengthscales = typical * np.geomspace(
            LENGTHSCALE_FACTORS[0], LENGTHSCALE_FACTORS[-1], _SCANNED_LENGTHSCALES
        )
    lengths = np.sort(array(lengthscales, "lengthscales").ravel())
    if not len(lengths) or not (np.isfinite(lengths) & (lengths > 0)).all():
        raise ValueError(f"lengthscales must be one or more positive numbers, not {lengths.tolist()}.")
    fitted, trials = subject.lengthscales(), []
    for length in lengths:
        subject.set_lengthscales([value * (length / fitted[0].mean()) for value in fitted])
        if (trial := subject.trial(x)) is not None:
            trials.append(
                (float(trial.lengthscales[0].mean()), trial.eigenvalue, trial.rounding, trial.refutes)
            )
    if not trials:
        raise ValueError("The kernel refuses all these lengthscales. Pass longer ones.")
    reached, eigenvalues, rounding, refuted = map(np.array, zip(*trials, strict=True))
    ax = axes(ax, title)
    (line,) = ax.plot(reached, eigenvalues, label=label)
    ax.plot(reached[refuted], eigenvalues[refuted], "x", color=line.get_color())
    ax.axhline(0, color="k", linewidth=0.6)
    # Within this band round zero the scale is linear, so that rounding does not look like a fault.
    band = max(rounding.max(), 1e-6 * np.abs(eigenvalues).max(), np.finfo(float).tiny)
    ax.set_yscale("symlog", linthresh=10 ** np.ceil(np.log10(band)))
    ax.set(xscale="log", xlabel="lengthscale", ylabel="smallest eigenvalue")
    if label is not None:
        legend(ax, [line])
    return ax


def _errors_and_variances(model: GP, x: Any, y: Any, noise: Any) -> tuple[torch.Tensor, torch.Tensor]:
    if noise is None:
        require_gaussian_noise(model, "Score it with leave_one_out or log_predictive instead.")
    if x is None and y is None and noise is None and getattr(model, "keeps_data", False):
        left_out = model.leave_one_out()
        if left_out.mean.dim() > 1:
            raise ValueError("This is for one model with one output. Pass a model without batches or tasks.")
        return model.train_targets - left_out.mean, left_out.predictive_variance
    if x is None or y is None:
        raise ValueError("Pass both held-out points x and their targets y.")
    x, y, noise = paired(x, y, noise)
    points = as_points(x, model, "x")
    latent = predict(model, points)
    errors = values_on(y, points, "y") - latent.mean
    if noise is None:
        return errors, model.likelihood(latent, points.to(latent.mean.dtype)).variance
    variances = values_on(noise, points, "noise")
    require_variances(variances, "noise")
    return errors, latent.variance + variances


@torch.no_grad()
def calibration(
    model: GP,
    x: Any = None,
    y: Any = None,
    *,
    noise: Any = None,
    ax: Any = None,
    title: str | None = None,
    label: str | None = None,
) -> Any:
    """The share of targets within each central predictive interval. Below the diagonal, it is too sure.

    :param model: A model with one output, in evaluation mode.
    :param x: Held-out points ``(m, D)``. Without them, each observation is left out in turn.
    :param y: Their targets ``(m,)``.
    :param noise: Their noise variances, in place of the model's.
    :param ax: The axes to draw on; by default those of a new figure.
    :param title: The text above the picture.
    :param label: The curve's name in the legend.
    :return: The axes.
    :raises ValueError: For only one of ``x`` and ``y``, if all targets are missing, or if their noise is
        not Gaussian.
    """
    errors, variances = _errors_and_variances(model, x, y, noise)
    # The level of the narrowest interval that holds each target.
    needed: Any = torch.erf(errors.abs() / (2 * variances).sqrt()).where(errors != 0, 0)
    needed = np.sort(array(needed[~errors.isnan()]))
    if not len(needed):
        raise ValueError("All targets are missing. Pass at least one that is a number.")
    levels, ax = np.linspace(0, 1, 201), axes(ax, title)
    # The band depends on the number of targets, so curves share it only if they share that.
    if (band := f"calibration-{len(needed)}") not in [part.get_gid() for part in ax.collections]:
        spread = 2 * np.sqrt(levels * (1 - levels) / len(needed))
        ax.fill_between(levels, levels - spread, levels + spread, color="k", alpha=0.1, linewidth=0, gid=band)
        ax.plot([0, 1], [0, 1], "k--", linewidth=0.8)
    handles = ax.plot(levels, np.searchsorted(needed, levels, side="right") / len(needed), label=label)
    ax.set(xlim=(0, 1), ylim=(0, 1), aspect="equal", xlabel="stated probability", ylabel="observed share")
    if label is not None:
        legend(ax, handles)
    return ax
