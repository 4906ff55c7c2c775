"""Objects that give a detection or two in a scan, which shows their place and nothing of their shape."""

import math

import numpy as np
import torch
from scipy.spatial import KDTree
from torch import Tensor

from ...linalg.host_autograd import host_array
from ..filter import starting
from ..filter.free_body import FreeBody
from ..filter.measurement import with_scan_counted
from ..filter.model import Model
from ..filter.scans import Scan
from ..filter.state import Given, Outcome, State
from .clustering import Flags, Floats, Indices

#: An object is a point while its scans have fewer points than this on average.
RESOLVED = 2.5
# The deviation of a detection about the object's centre, in sizes.
_SCATTER = 0.5
# The deviation of the position before the first detection, in sizes.
_UNKNOWN = 100.0
# The density of clutter at a place is told from the distance to this many other detections.
_NEIGHBOURS = 3


def _detection(model: Model, state: State, scan: Scan) -> tuple[Tensor, Tensor]:
    """The mean of each object's points less its prediction ``(B, dim)``, and that mean's covariance."""
    identity = model.identity[model.position, model.position]
    shares = scan.present / scan.present.sum(-1, keepdim=True)
    error = (shares[..., None] * (scan.points - state.mean[:, None, model.position])).sum(1) - state.anchor
    noise = model.noise * identity if scan.noise is None else scan.noise
    # The detections of one scan share most of their error, so several count as one.
    noise = (shares[..., None, None] * noise).sum(1)
    return error, noise + (_SCATTER * state.size[..., None]).square() * identity


class PointBody(FreeBody):
    """Keeps the prior's shape, by default a disc as wide as the noise. The filter is then Kalman's."""

    def first_state(self, model: Model, given: Given, scan: Scan) -> State:
        if given.size is None:
            given = given._replace(size=model.noise.sqrt().view(1, 1))
        state = starting.first_state(model, given, scan._replace(viewpoint=None))
        root = state.root.clone()
        root[:, model.position, model.position] = (
            _UNKNOWN * state.size[..., None] * model.identity[model.position, model.position]
        )
        return state._replace(root=root)

    def update(self, model: Model, given: Given, prior: State, scan: Scan) -> tuple[State, Outcome]:
        error, noise = _detection(model, prior, scan)
        whitening = torch.linalg.inv(torch.linalg.cholesky(noise))
        design, error = whitening @ model.identity[model.position], (whitening @ error[..., None])[..., 0]
        state, log_density = prior.conditioned(design, error, torch.ones_like(error))
        keep_anchor = torch.ones_like(state.size, dtype=torch.bool)
        return prior, Outcome(
            with_scan_counted(model, state, scan, scan.present, keep_anchor), scan.present, log_density
        )


def log_densities(model: Model, prior: State, scan: Scan) -> Floats:
    """The log-density of each object's detection, before it was seen."""
    error, noise = _detection(model, prior, scan)
    rows = prior.root[:, model.position]
    predicted = torch.distributions.MultivariateNormal(0 * error, noise + rows @ rows.mT, validate_args=False)
    return host_array(predicted.log_prob(error))


def log_clutter(cells: Floats, owner: Indices, confirmed: Flags, places: Floats) -> Floats:
    """The log-density, near some places, of the detections that no confirmed track explains."""
    unexplained, dim = cells[~np.r_[confirmed, False][owner]], cells.shape[1]
    # The nearest of them may be the detection in question.
    others = min(_NEIGHBOURS, len(unexplained) - 1)
    if others < 1:
        return np.full(len(places), -np.inf)
    radius = KDTree(unexplained).query(places, [others + 1])[0][:, 0]
    ball = math.pi ** (dim / 2) / math.gamma(dim / 2 + 1)
    return math.log(others / ball) - dim * np.log(radius.clip(min=np.finfo(float).tiny))
