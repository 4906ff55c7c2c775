"""One instance of every manifold, and of every size that takes its own path."""

import gpytorch_metric as gm

MANIFOLDS = [
    gm.Euclidean(3),
    gm.Circle(24.0),
    gm.Sphere(2, radius=3.0),
    gm.Torus(1),
    gm.Torus(2, period=(360.0, 24.0)),
    gm.Torus(10),
    gm.ProjectiveSpace(1),
    gm.ProjectiveSpace(2),
    gm.ProjectiveSpace(30),
    gm.SpecialOrthogonal(2),
    gm.SpecialOrthogonal(3),
    gm.SpecialOrthogonal(5),
    gm.Hyperbolic(1),
    gm.Hyperbolic(3, radius=2.0),
]
