"""The geodesics of each manifold, behind a space's ``exp``, ``log`` and ``mean``."""
