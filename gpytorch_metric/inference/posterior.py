"""Names under which pickled predictions of release 0.1 find their classes."""

from .dense import DenseCache as Cache
from .dense import DensePosterior as Posterior

__all__ = ["Cache", "Posterior"]
