"""The class of a finite metric, from its matrix of distances."""

import numpy as np

from ...validity import Validity

#: The most points whose whole matrix is computed, stored and classified without being asked for.
DENSE_LIMIT = 2500

# A computed distance is a few roundings away from the true one.
_ROUNDING = 16 * float(np.finfo(np.float64).eps)


def _conditionally_negative(matrix: np.ndarray, rounding: float) -> bool:
    """Whether ``c' matrix c <= 0`` whenever ``sum(c) = 0``, up to a relative error in each entry."""
    from scipy.linalg import LinAlgError, cholesky

    # Inner products about a central point, scaled to a unit diagonal: far points then hide no near fault.
    radii = matrix[np.median(matrix, axis=1).argmin()]
    if not radii.any():
        return not matrix.any()
    scale = np.where(radii > 0, radii, radii[radii > 0].min()) ** -0.5
    sums, scales = np.add.outer(radii, radii), np.outer(scale, scale)
    products = (sums - matrix) * scales
    products[np.diag_indices_from(products)] += rounding * np.linalg.norm((sums + matrix) * scales)
    try:
        cholesky(products, overwrite_a=True, check_finite=False)
    except LinAlgError:
        return False
    return True


def groups(distances: np.ndarray) -> np.ndarray:
    """For each point, the first point at a finite distance from it."""
    return np.isfinite(distances).argmax(1)


def classify(distances: np.ndarray, rounding: float = 0.0) -> Validity:
    """The highest class that holds, by Schoenberg's test on each group of points at finite distances.

    :param rounding: The relative error of the entries, if it is more than that of float64.
    """
    rounding = max(rounding, _ROUNDING)
    labels, validity = groups(distances), Validity.HILBERTIAN
    for label in np.flatnonzero(np.bincount(labels) > 2):
        block = distances[np.ix_(labels == label, labels == label)]
        block = block / (block.max() or 1)
        if validity == Validity.HILBERTIAN and not _conditionally_negative(block**2, 2 * rounding):
            validity = Validity.NEGATIVE_TYPE
        if validity == Validity.NEGATIVE_TYPE and not _conditionally_negative(block, rounding):
            return Validity.NEITHER
    return validity
