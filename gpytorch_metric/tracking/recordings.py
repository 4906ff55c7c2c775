"""Lidar points from a CSV file, as scans."""

import csv
import io
import math
from collections import defaultdict
from itertools import pairwise
from os import PathLike
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

_DELIMITERS = ",;\t|"
_NEEDED = ("time", "x", "y")


class Recording(NamedTuple):
    """Scans in order of time."""

    #: ``(T,)``
    times: Tensor
    #: Points ``(M, 3)`` for each time, or ``(M, 2)`` if the file has no z.
    scans: list[Tensor]

    @property
    def dt(self) -> Tensor:
        """The time before each scan, zero for the first."""
        return self.times.diff(prepend=self.times[:1])


def _header(lines: list[str], path: Path) -> tuple[int, str, list[str]]:
    """The header's line, its delimiter and its names."""
    for number, line in enumerate(lines[:100]):
        for delimiter in _DELIMITERS:
            names = [
                name.strip().lower()
                for name in next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
            ]
            if set(_NEEDED) <= set(names):
                return number, delimiter, names
    raise ValueError(
        f"{path} has no header with the columns time, x and y (and z, for 3-D). It begins with "
        f"{''.join(lines[:1])[:80]!r}. Name the columns so, and save it as CSV in UTF-8."
    )


def read_scans(path: str | PathLike[str], *, decimal: str = ".", encoding: str = "utf-8-sig") -> Recording:
    """Read rows with the columns ``time``, ``x``, ``y`` and optionally ``z`` and ``frame``.

    Points with the same ``frame``, or else the same ``time``, are one scan. Other columns are ignored.

    :param decimal: The decimal mark.
    """
    path = Path(path)
    if decimal not in (".", ","):
        raise ValueError(f'decimal must be "." or ",", not {decimal!r}.')
    try:
        lines = list(io.StringIO(path.read_text(encoding=encoding)))
    except UnicodeError as error:
        raise ValueError(
            f"{path} is not {encoding} text ({error}). Save it as CSV in UTF-8, or pass encoding=."
        ) from None
    start, delimiter, names = _header(lines, path)
    wanted = [name for name in ("time", "x", "y", "z") if name in names]
    if repeated := [name for name in (*wanted, "frame") if names.count(name) > 1]:
        raise ValueError(f"{path} has more than one column named {repeated[0]}. Rename or drop the others.")
    reader = csv.reader(lines[start + 1 :], delimiter=delimiter, skipinitialspace=True)

    def number(row: dict[str, str], name: str) -> float:
        text = row.get(name, "").strip().replace("\N{MINUS SIGN}", "-")
        try:
            value = math.nan if decimal != "." and "." in text else float(text.replace(decimal, "."))
        except ValueError:
            value = math.nan
        if not math.isfinite(value):
            remedy = "Correct or drop the row."
            if ("," if decimal == "." else ".") in text:
                other = 'commas, pass decimal=","' if decimal == "." else 'points, pass decimal="."'
                remedy = f"Save it without thousands separators; for decimal {other}."
            raise ValueError(
                f"Line {line} of {path}: {name} is {text[:40]!r}, not a plain finite number. {remedy}"
            )
        return value

    groups: dict[float, list[list[float]]] = defaultdict(list)
    try:
        rows = [(start + 1 + reader.line_num, cells) for cells in reader]
    except csv.Error as error:
        raise ValueError(f"{path} is not valid CSV ({error}). Look for a quote that is not closed.") from None
    # A sheet for a planar scanner may keep the column z, empty.
    if "z" in names and not any("".join(cells[names.index("z") :][:1]).strip() for _, cells in rows):
        wanted.remove("z")
    for line, cells in rows:
        if not "".join(cells).strip():
            continue
        if "".join(cells[len(names) :]).strip():
            raise ValueError(
                f"Line {line} of {path} has {len(cells)} cells, but the header has "
                f"{len(names)}. Quote the cells that hold {delimiter!r}."
            )
        row = dict(zip(names, cells, strict=False))
        groups[number(row, "frame" if "frame" in names else "time")].append(
            [number(row, name) for name in wanted]
        )
    if not groups:
        raise ValueError(f"{path} has a header, but no points.")
    return _in_order({frame: torch.tensor(own, dtype=torch.float64) for frame, own in groups.items()}, path)


def _in_order(tables: dict[float, Tensor], path: Path) -> Recording:
    """From each frame's rows of time and coordinates."""
    spans = sorted(
        (table[:, 0].min().item(), table[:, 0].max().item(), frame) for frame, table in tables.items()
    )
    for (start, end, first), (next_start, next_end, second) in pairwise(spans):
        if start == next_start or end > next_end:
            raise ValueError(
                f"In {path}, frame {second:.15g} at time {next_start:.15g} does not follow frame "
                f"{first:.15g}, which lasts from {start:.15g} to {end:.15g}. A spreadsheet may have rounded "
                "the times: save them with all digits. If frame numbers repeat, or such frames are one "
                "scan, drop the column frame."
            )
    times = torch.tensor([span[0] for span in spans], dtype=torch.float64)
    return Recording(times, [tables[span[2]][:, 1:] for span in spans])
