"""The manual's table of spaces and profiles. Rewrite it with `python -m tests.kernels.validity_table`."""

import math
import re

import numpy as np

import gpytorch_metric as gm

from ..processes import ROOT

PAGE = ROOT / "docs" / "reference" / "kernels.md"
TABLE = re.compile(r"(?<=<!-- table -->\n).*?(?=<!-- end of table -->)", re.DOTALL)
PROFILES = {"Rough": gm.Exponential(), "Smooth": gm.Matern(1.5), "Compact": gm.Wendland()}
EXAMPLES = {
    "path": gm.Graph.from_edges([[0, 1], [1, 2]]),
    "star": gm.Graph.from_edges([[0, 1], [0, 2], [0, 3]]),
    "K_3_2": gm.Graph.from_edges([[left, right] for left in range(3) for right in (3, 4)]),
    "tetrahedron": gm.Mesh(np.eye(4, 3), [[0, 1, 2], [0, 1, 3], [0, 2, 3], [1, 2, 3]]),
}
EXAMPLES |= {
    "surface": gm.MeshSurface(EXAMPLES["tetrahedron"]),
    "edges": gm.GraphEdges(EXAMPLES["star"]),
    "operator": gm.OperatorSpace(np.array([[1.0, -1.0], [-1.0, 1.0]])),
    "eigenpairs": gm.EigenSpace([1.0], lambda x: x.cos()),
}
# Each row is shown as it is built.
ROWS = """
    Euclidean(3); Euclidean(4); Circle(); Sphere(2); Sphere(4); Torus(2); ProjectiveSpace(2);
    SpecialOrthogonal(2); SpecialOrthogonal(3); SpecialOrthogonal(4);
    SpecialUnitary(2); SpecialUnitary(3); SpecialEuclidean(2);
    SpecialEuclidean(3); Hyperbolic(2); SPD(2); LogEuclideanSPD(2); LogCholeskySPD(2);
    BuresWassersteinSPD(2); Grassmann(4, 2); Stiefel(4, 2); Simplex(3); Hypercube(8); HammingGraph(8, 4);
    Tanimoto(8); Functions(range(50)); Wasserstein1D(20, p=1); Wasserstein1D(20, p=2); SlicedWasserstein(2);
    GaussianWasserstein(2); DiagonalGaussianWasserstein(2); MMD(2, 20, 1.0); EnergyDistance(2, 20);
    CramerVonMises(2, 20, 10.0); JensenShannon(3); SquareRoot(Sphere(2)); MetricSpace(distance)
"""
FINITE_ROWS = {
    "`Graph`: a path": "path",
    "`Graph`: any other tree": "star",
    "`Graph`: K(3, 2), for example": "K_3_2",
    "`Mesh`: a tetrahedron, for example": "tetrahedron",
    "`MeshSurface`": "surface",
    "`GraphEdges`": "edges",
    "`OperatorSpace`": "operator",
    "`EigenSpace`": "eigenpairs",
}


def spaces():
    names = {**vars(gm), "distance": lambda x, y: (x - y).abs().sum(-1)}
    built = {f"`{row.strip()}`": eval(row.strip(), names) for row in ROWS.split(";")}
    return built | {label: EXAMPLES[name] for label, name in FINITE_ROWS.items()}


def cell(kind, *arguments):
    """What happens when the kernel is built."""
    try:
        largest = getattr(kind(*arguments), "largest_lengthscale", math.inf)
    except (ValueError, NotImplementedError):
        return "no"
    return "yes" if largest == math.inf else f"l ≤ {largest / math.pi:g}π".replace(" 1π", " π")


def table():
    lines = [["Space", "Class", *PROFILES, "Chordal", "Intrinsic"], ["---"] * (len(PROFILES) + 4)]
    for label, space in spaces().items():
        lines.append([label, space.validity.name.lower().replace("_", " ").replace("hilb", "Hilb")])
        lines[-1] += [cell(gm.MetricKernel, space, profile) for profile in PROFILES.values()]
        lines[-1] += [cell(gm.ChordalKernel, space, gm.Gaussian()), cell(gm.IntrinsicMaternKernel, space)]
    return "".join(f"| {' | '.join(line)} |\n" for line in lines)


if __name__ == "__main__":
    PAGE.write_text(TABLE.sub(table(), PAGE.read_text(encoding="utf-8")), encoding="utf-8")
