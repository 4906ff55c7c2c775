"""A model's observations as one value, so that a change of them is made whole or not at all."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, cast

import numpy as np
import torch
from torch import Tensor

from ..compute.batches import concatenate, unexpand
from ..inference.rows import Functionals
from ..inputs import data
from ..inputs.data import Inputs
from ..inputs.labels import axes_of
from ..inputs.missing import observed_rows
from ..inputs.rows import are_alike, at_rows


class Dataset(NamedTuple):
    """Each row has a site, a kind, a target, a known variance or none, and a label."""

    #: ``(..., n, D)`` each.
    inputs: Inputs
    #: ``(..., n)``, or ``(..., n, tasks)``.
    targets: Tensor
    #: The known variances; NaN for a row that has the likelihood's. Several outputs may have one each.
    noise: Tensor | None = None
    tasks: int | None = None
    #: What the rows measure, unless all are values.
    functionals: Functionals | None = None
    #: The index that the rows had in the user's tables, if all had one.
    labels: np.ndarray | None = None
    #: Whether a NaN target is a missing one, because it came under GPyTorch's policy to skip those.
    has_gaps: bool = False

    @property
    def size(self) -> int:
        return self.inputs[0].shape[-2]

    @property
    def event_dims(self) -> int:
        return 1 if self.tasks is None else 2

    @property
    def batch_shape(self) -> torch.Size:
        return data.common_batch(*(x.shape[:-2] for x in self.inputs), self.targets.shape[: -self.event_dims])

    @property
    def noise_width(self) -> int:
        """How many known variances each point has."""
        has_several = self.tasks and self.noise is not None and self.inputs is not None and self.size
        return max(self.noise.shape[-1] // self.size, 1) if has_several else 1  # type: ignore[union-attr]

    def measures(self) -> Functionals:
        """What the rows measure, also where all are values."""
        return self.functionals or Functionals.values(self.inputs[0])

    def all_noise(self, beside: Dataset) -> Tensor:
        """The known variances, also where there are none, and as many for each point as another set needs."""
        noise = self.targets.new_full((self.size,), torch.nan) if self.noise is None else self.noise
        return (
            noise.repeat_interleave(beside.noise_width, -1)
            if beside.noise_width > self.noise_width
            else noise
        )

    def observed(self) -> Tensor | None:
        """The places of the flat targets that are present, if missing ones are to be skipped."""
        return observed_rows(self.targets.flatten(-self.event_dims), self.has_gaps)

    def mapped(self, function: Callable[[Tensor], Tensor]) -> Dataset:
        """This dataset with every tensor passed through ``function``."""
        targets, noise = (None if part is None else function(part) for part in (self.targets, self.noise))
        inputs = self.inputs and tuple(map(function, self.inputs))
        functionals = self.functionals and self.functionals.mapped(function)
        return Dataset(
            inputs, cast(Tensor, targets), noise, self.tasks, functionals, self.labels, self.has_gaps
        )

    def with_batch_dims(self, dims: int) -> Dataset:
        """Without the leading batch dimensions beyond ``dims``, which must have size one."""

        def trimmed(tensor: Tensor, event_dims: int) -> Tensor:
            return tensor.reshape(tensor.shape[-dims - event_dims :])

        noise = None if self.noise is None else trimmed(self.noise, 1)
        inputs = tuple(trimmed(x, 2) for x in self.inputs)
        return self._replace(inputs=inputs, targets=trimmed(self.targets, self.event_dims), noise=noise)

    def followed_by(self, new: Dataset) -> Dataset:
        """Both sets, in this one's float types, with inputs and targets expanded to the common batch."""
        batch, event = data.common_batch(self.batch_shape, new.batch_shape), self.event_dims
        pairs = zip(self.inputs, data.like_inputs(new.inputs, self.inputs), strict=True)
        inputs = tuple(concatenate((unexpand(old, 2), unexpand(x, 2)), -2, 2) for old, x in pairs)
        targets = concatenate((self.targets, data.like_targets(new.targets, self.targets)), -event, event)
        if batch:
            inputs = tuple(x.expand(*batch, -1, -1) for x in inputs)
            targets = targets.expand(*batch, *targets.shape[-event:])
        noise = None
        if self.noise is not None or new.noise is not None:
            noise = self.all_noise(new)
            noise = concatenate((noise, new.all_noise(self).to(noise.dtype)), -1, 1)
        plain = self.functionals is None and new.functionals is None
        functionals = None if plain else self.measures().followed_by(new.measures())
        has_gaps = self.has_gaps or new.has_gaps
        return Dataset(inputs, targets, noise, self.tasks, functionals, self.labels_with(new), has_gaps)

    def labels_with(self, new: Dataset) -> np.ndarray | None:
        """The labels of both sets, if they are of one kind."""
        if not (self.size and new.size):
            return self.labels if self.size else new.labels
        if self.labels is None or new.labels is None or not are_alike(self.labels, new.labels):
            return None
        return np.concatenate((self.labels, new.labels))

    def select(self, rows: slice | Tensor) -> Dataset:
        inputs = tuple(unexpand(x, 2)[..., rows, :].expand(*x.shape[:-2], -1, -1) for x in self.inputs)
        targets = self.targets[..., rows] if self.tasks is None else self.targets[..., rows, :]
        noise = (
            None
            if self.noise is None
            else self.noise.unflatten(-1, (self.size, self.noise_width))[..., rows, :].flatten(-2)
        )
        functionals, labels = self.functionals and self.functionals.select(rows), self.labels
        if labels is not None:
            labels = labels[rows.cpu().numpy() if isinstance(rows, Tensor) else rows]
        return Dataset(inputs, targets, noise, self.tasks, functionals, labels, self.has_gaps)

    def without(self, rows: Sequence[int]) -> Dataset:
        kept = torch.ones(self.size, dtype=torch.bool, device=self.targets.device)
        kept[torch.tensor(rows, dtype=torch.long, device=kept.device)] = False
        return self.select(kept.nonzero().squeeze(-1))

    def positions(self, indices: Any) -> list[int]:
        """The distinct rows that a number, a list, a slice or a mask stands for."""
        if isinstance(indices, slice):
            return sorted(range(self.size)[indices])
        if str(getattr(indices, "dtype", "")).startswith("bool"):
            indices = at_rows(indices, self.labels, "the mask")
        if axes_of(indices) and sum(size > 1 for size in indices.shape) > 1:
            raise ValueError(
                "The mask is a labelled grid, but the model's observations have no such "
                "coordinates. Pass one entry for each row of model.train_targets, or mask.to_numpy() if it "
                "is in the order of the grid."
            )
        entries = indices if isinstance(indices, Tensor) else np.asarray(indices, dtype=object)
        values = [entry.item() if hasattr(entry, "item") else entry for entry in entries.flatten().tolist()]
        is_mask = bool(values) and all(type(value) is bool for value in values)
        if is_mask:
            if len(values) != self.size:
                raise IndexError(f"The mask has {len(values)} entries for {self.size} observations.")
            return [row for row, chosen in enumerate(values) if chosen]
        for value in values:
            if type(value) not in (int, float) or not -self.size <= value < self.size or value % 1:
                raise IndexError(
                    f"There is no observation {value}: the model holds {self.size}, counted from 0."
                )
        return sorted({int(value) % self.size for value in values})
