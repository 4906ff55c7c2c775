"""Rough costs, in the floating-point operations of a large matrix product, by which solvers are compared."""

#: One step of a loop in Python, of a few dozen small operations.
PYTHON_STEP = 4e6
#: One entry of a kernel matrix.
KERNEL_ENTRY = 400
#: A model for large data takes an exact solver whose factor is at most this much work: some twenty seconds.
AFFORDABLE_WORK = 1e12


def dense_work(size: int) -> float:
    """Evaluating and factoring a whole matrix."""
    return size**2 * (size / 3 + KERNEL_ENTRY / 2)
