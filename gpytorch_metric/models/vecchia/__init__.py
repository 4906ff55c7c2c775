"""One joint GP for large data, from Vecchia's approximation of the latent function."""

from .model import VecchiaGP

__all__ = ["VecchiaGP"]
