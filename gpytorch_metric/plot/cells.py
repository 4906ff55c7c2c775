"""The cells round the rows or the columns of a map's grid. The index -1 stands for an empty cell."""

import numpy as np

# A step this many times those beside it is a hole in the grid, and not two wide cells.
_HOLE = 3
_LONE_CELL_DEGREES = 2.0


def cells(centres: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The rising edges of the cells, and the index of each cell's centre."""
    centres, indices = np.unique(centres, return_index=True)
    steps = np.diff(centres) if len(centres) > 1 else np.array([_LONE_CELL_DEGREES])
    padded = np.pad(steps, 1)
    beside = np.maximum(padded[:-2], padded[2:])
    holes = np.flatnonzero((steps > _HOLE * beside) & (beside > 0))
    steps[holes] = beside[holes]
    edges = np.append(
        centres[0] - steps[0] / 2, centres + np.append(steps[: len(centres) - 1], steps[-1]) / 2
    )
    return np.insert(edges, holes + 2, centres[holes + 1] - steps[holes] / 2), np.insert(
        indices, holes + 1, -1
    )


def round_the_globe(edges: np.ndarray, indices: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Cells of longitude, moved to lie from -180 to 180 degrees, cut at the date line."""
    cuts = np.unique(np.append((edges + 180) % 360 - 180, (-180, 180)))
    middles = ((cuts[:-1] + cuts[1:]) / 2 - edges[0]) % 360 + edges[0]
    return cuts, np.append(indices, -1)[np.searchsorted(edges, middles, side="right") - 1]
