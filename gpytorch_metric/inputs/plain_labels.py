"""The labels of a model's rows as the plain values of a checkpoint."""

import datetime
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch


def plain_labels(labels: np.ndarray) -> dict[str, Any]:
    """What ``torch.load(weights_only=True)`` opens."""
    if labels.dtype.names:
        return {"fields": {name: plain_labels(labels[name]) for name in labels.dtype.names}}
    if labels.dtype == object:
        return {"items": list(map(_plain_item, labels))}
    return {"type": labels.dtype.str, "bytes": torch.from_numpy(labels.copy().view(np.uint8))}


def labels_from(saved: Mapping[str, Any]) -> np.ndarray:
    """The inverse of ``plain_labels``."""
    if "fields" in saved:
        fields = {name: labels_from(field) for name, field in saved["fields"].items()}
        cells = np.empty(max(map(len, fields.values())), [(name, fields[name].dtype) for name in fields])
        for name, field in fields.items():
            cells[name] = field
        return cells
    if "items" in saved:
        return np.fromiter(map(_item_from, saved["items"]), object)
    return saved["bytes"].cpu().numpy().view(saved["type"]).copy()


def _plain_item(label: Any) -> Any:
    """A label of any other type becomes text. An index of that type is then refused, and not misread."""
    if isinstance(label, tuple):
        return tuple(map(_plain_item, label))
    if isinstance(label, datetime.date):
        return {"time" if isinstance(label, datetime.datetime) else "date": label.isoformat()}
    label = label.item() if isinstance(label, np.number) else label
    return label if label is None or type(label) in (bool, int, float) else str(label)


def _item_from(saved: Any) -> Any:
    if isinstance(saved, tuple):
        return tuple(map(_item_from, saved))
    if not isinstance(saved, Mapping):
        return saved
    if "date" in saved:
        return datetime.date.fromisoformat(saved["date"])
    import pandas

    time = pandas.Timestamp(saved["time"])
    # One index holds one zone, and summer time would make two offsets.
    return time if time.tz is None else time.tz_convert("UTC")
