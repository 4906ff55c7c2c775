"""The tracks of a whole recording, each given all of its scans."""

from collections.abc import Sequence

import numpy as np
import torch

from ..filter import motion
from ..filter.model import Model
from ..filter.state import Moment, State, replaced
from .records import Register


def smooth(model: Model, moments: Sequence[Moment], registers: Sequence[Register]) -> list[State | None]:
    """The smoothed state of each moment's tracks. A track that has ended keeps its last filtered state."""
    states = [moments[-1].state]
    for k in reversed(range(len(moments) - 1)):
        state, later = moments[k].state, states[-1]
        _, *places = np.intersect1d(registers[k].identity, registers[k + 1].identity, return_indices=True)
        if state is not None and later is not None and len(places[0]):
            rows, later_rows = (torch.as_tensor(each, device=model.table.device) for each in places)
            state = replaced(
                state, rows, motion.smoothed(model, state.of(rows), moments[k].dt, later.of(later_rows))
            )
        states.append(state)
    return states[::-1]
