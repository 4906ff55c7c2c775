"""The exact solver for fixed sites by times, and for plain series."""
