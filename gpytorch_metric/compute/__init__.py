"""How work is cut up and run: tiles, batches, memory, precision and random numbers."""
