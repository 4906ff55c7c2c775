"""Where the classes that older pickles name are now."""

import importlib
import sys
from functools import partial
from types import ModuleType

_PACKAGE = __name__.partition(".")[0]

#: From a module that is gone to its successor, and from a single ``module:name`` to its new place.
#: A single name may also have left a module that importing the package loads.
MOVED = {
    "inference.basis": "solvers.basis",
    "inference.dense": "solvers.dense.posterior",
    "inference.distribution": "predictions.distribution",
    "inference.forks": "solvers.dense.forks",
    "inference.functionals:Functionals": "saved.models:FunctionalsWithNoise",
    "inference.low_rank": "solvers.low_rank",
    "inference.posterior": "solvers.dense.posterior",
    "inference.posterior:Cache": "solvers.dense.posterior:DenseCache",
    "inference.posterior:Posterior": "solvers.dense.posterior:DensePosterior",
    "inference.solution": "solvers.dense.solution",
    "inference.sparse": "solvers.sparse",
    "inference.tangent_distribution": "predictions.tangent",
    "linalg.sparse_autograd": "linalg.sparse.autograd",
    "linalg.sparse_entries": "linalg.sparse.entries",
    "linalg.sparse_expansions": "linalg.sparse.expansions",
    "linalg.sparse_factor": "linalg.sparse.factor",
    "linalg.sparse_gram": "linalg.sparse.gram",
    "linalg.sparse_operator": "linalg.sparse.operator",
    "linalg.sparse_ordering": "linalg.sparse.ordering",
    "linalg.sparse_pattern": "linalg.sparse.pattern",
    "linalg.sparse_precision": "linalg.sparse.precision",
    "linalg.sparse_resolvents": "linalg.sparse.resolvents",
    "models.fitting": "fitting",
    "models.latent.classes": "predictions.classes",
    "models.latent.counts": "models.counts",
    "models.latent.model": "models.latent",
    "models.local.marginals": "predictions.marginals",
    "models.local.model": "models.local",
    "models.local.outputs": "models.local_outputs",
    "models.local.storage": "solvers.neighbours.storage",
    "models.optimization": "fitting.result",
    "models.vecchia.field": "solvers.neighbours.field",
    "models.vecchia.model": "models.vecchia",
    "models.vecchia.posterior:VecchiaMoments": "saved.posteriors:moments_at",
    "models.vecchia.posterior:_rebuilt": "saved.posteriors:from_neighbours",
    "spaces.from_geoopt": "spaces.geoopt_bridge.spaces",
    "spaces.geoopt_factors": "spaces.geoopt_bridge.factors",
    "spaces.to_geoopt": "spaces.geoopt_bridge.manifolds",
    "tracking.geometry": "tracking.filter.geometry",
    "tracking.recordings": "tracking.files.recordings",
    "tracking.shapes": "tracking.filter.shapes",
    "tracking.state": "tracking.filter.state",
    "tracking.state:Model": "tracking.files.estimates:PickledModel",
}


def _find(module: str, name: str) -> object:
    place = MOVED.get(f"{module}:{name}") or MOVED.get(module)
    # Tools that walk through `sys.modules` ask each for such names, and must not load the extras.
    if place is None or name.startswith("__"):
        raise AttributeError(f"module '{_PACKAGE}.{module}' has no attribute {name!r}")
    successor, _, new_name = place.partition(":")
    return getattr(importlib.import_module(f"{_PACKAGE}.{successor}"), new_name or name)


def register_old_paths() -> None:
    """Let ``pickle`` find each old name. It looks for modules in ``sys.modules`` before any file."""
    for module in {path.partition(":")[0] for path in MOVED}:
        path = f"{_PACKAGE}.{module}"
        vars(sys.modules.setdefault(path, ModuleType(path)))["__getattr__"] = partial(_find, module)
