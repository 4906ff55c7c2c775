"""How work is cut up and run: tiles, batches, memory, precision and random numbers."""

from .torchscript import let_geoopt_load

let_geoopt_load()
