"""Lidar or radar points from a CSV file, as scans."""

from __future__ import annotations

import csv
import gzip
import io
import re
from collections.abc import Mapping
from os import PathLike
from pathlib import Path
from types import MappingProxyType
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import torch
from torch import Tensor

if TYPE_CHECKING:
    import pandas as pd

_DELIMITERS = ",;\t| "
_AXES = ("x", "y", "z")
_SECONDS = {
    "s": 1,
    "sec": 1,
    "seconds": 1,
    "ms": 1e-3,
    "us": 1e-6,
    "µs": 1e-6,
    "μs": 1e-6,
    "ns": 1e-9,
    "min": 60,
    "h": 3600,
    "d": 86400,
    "day": 86400,
    "days": 86400,
}
_METRES = {"m": 1, "metres": 1, "meters": 1, "cm": 0.01, "mm": 1e-3, "km": 1e3, "ft": 0.3048, "in": 0.0254}
_NAME = re.compile(r"(time|x|y|z)(?:stamp)?\s*(?:[(\[](.*)[)\]]|[_/ ]\s*(\w+))?")
_DATE = re.compile(r"\d{4}-\d\d-\d\d")
_NO_RETURN = ("", "nan", "-nan", "na", "n/a", "null", "inf", "-inf")
# In seconds. Stamps that follow each other faster than this are of beams, and not of scans.
_FASTEST_SCAN = 2e-4
# A pause of this many such steps ends a sweep.
_PAUSE = 100
# A spreadsheet counts days from 1900. These are the years 1970 and 2100.
_DAY_NUMBERS = (25569, 73051)
# In days, seven minutes. As seconds, such steps between scans would be at over 200 Hz.
_SLOWEST_IN_DAYS = 0.005


class _Scans(NamedTuple):
    times: Tensor
    scans: list[Tensor]


class Recording(_Scans):
    """Scans in order of time. It unpacks as ``times, scans``.

    :param times: ``(T,)``
    :param scans: Points ``(M, 3)`` for each time, or ``(M, 2)`` if the file has no z.
    """

    #: Each further column by its name, with values ``(M,)`` for each scan: a tensor, or an array of text.
    columns: Mapping[str, list[Tensor] | list[np.ndarray]] = MappingProxyType({})

    @property
    def dt(self) -> Tensor:
        """``(T,)``, the time before each scan, zero for the first."""
        return self.times.diff(prepend=self.times[:1])


def _name_and_unit(heading: str) -> tuple[str, str]:
    """``("z", "mm")`` from ``z_mm`` or ``Z (mm)``. Any other column keeps its heading."""
    match = _NAME.fullmatch(heading.lower())
    if match and (match[3] is None or match[3] in (_SECONDS if match[1] == "time" else _METRES)):
        return match[1], (match[2] or match[3] or "").strip()
    return "frame" if heading.lower() == "frame" else heading, ""


def _header(lines: list[str], path: Path) -> tuple[int, str, list[tuple[str, str]]]:
    """The header's line, its delimiter, and its names with their units."""
    for number, line in enumerate(lines[:100]):
        for delimiter in _DELIMITERS:
            # NumPy starts its header with #.
            cells = next(
                csv.reader([line.lstrip("# ")[:10_000]], delimiter=delimiter, skipinitialspace=True), []
            )
            headings = [_name_and_unit(cell.strip()) for cell in cells]
            if {"time", "x", "y"} <= {name for name, _ in headings}:
                return number, delimiter, headings
    raise ValueError(
        f"{path} has no header with the columns time, x and y (and z, for 3-D). It begins with "
        f"{''.join(lines[:1])[:80]!r}. Name the columns so, and save it as CSV in UTF-8."
    )


def _cells(text: str, path: Path) -> tuple[pd.DataFrame, dict[str, str]]:
    """The rows that are not blank, as text and by line number; and the units of the columns."""
    import pandas as pd

    lines = text.split("\n")
    start, delimiter, headings = _header(lines, path)
    names = [name for name, _ in headings]
    if repeated := [name for name in ("time", *_AXES, "frame") if names.count(name) > 1]:
        raise ValueError(f"{path} has more than one column named {repeated[0]}. Rename or drop the others.")
    try:
        table = pd.read_csv(
            io.StringIO("\n".join(["", *lines[start + 1 :]])),
            sep=delimiter,
            names=range(max(len(names), *(line.count(delimiter) + 1 for line in lines[start:]))),
            dtype=str,
            na_filter=False,
            skipinitialspace=True,
            skip_blank_lines=False,
        )
    except pd.errors.ParserError as error:
        raise ValueError(f"{path} is not valid CSV ({error}). Look for a quote that is not closed.") from None
    table = table.apply(lambda column: column.str.strip()).set_axis(table.index + start + 1)
    table = table[(table != "").any(axis=1) & ~table[0].str.match("# ")]
    if (spare := (table.iloc[:, len(names) :] != "").any(axis=1)).any():
        raise ValueError(
            f"Line {spare.idxmax()} of {path} has more cells than the header's {len(names)}. Quote the cells "
            f"that hold {delimiter!r}."
        )
    table = table.iloc[:, : len(names)].set_axis(names, axis=1)
    table, units = table.loc[:, ~table.columns.duplicated() & (table.columns != "")], dict(headings)
    if len(table):
        first = table.iloc[0].str.lower().str.strip("()[] ")
        if all(first[axis] in (*_METRES, "-") for axis in "xy"):
            table, units = table.iloc[1:], {name: units[name] or first[name].strip("-") for name in table}
    if not len(table):
        raise ValueError(f"{path} has a header, but no points.")
    return table, units


def _floats(cells: pd.Series, decimal: str) -> pd.Series:
    """NaN for a cell that is no plain number."""
    cells = cells.str.replace("\N{MINUS SIGN}", "-")
    plain = cells.str.fullmatch(rf"[-+]?([0-9]+[{decimal}]?[0-9]*|[{decimal}][0-9]+)([eE][-+]?[0-9]+)?")
    return cells.str.replace(decimal, ".").where(plain, "nan").astype(float)


def _numbers(cells: pd.Series, decimal: str, path: Path) -> np.ndarray:
    """Finite numbers. Times may also be ISO 8601 dates, which become seconds since 1970."""
    import pandas as pd

    values = _floats(cells, decimal)
    dated = cells.name == "time" and _DATE.match(cells.iloc[0])
    if dated:
        stamps = pd.to_datetime(cells.str.replace(",", "."), format="ISO8601", utc=True, errors="coerce")
        values = (stamps - pd.Timestamp(0, tz="UTC")).dt.as_unit("us").dt.total_seconds()
    if (bad := ~np.isfinite(values)).any():
        text, remedy = cells[bad.idxmax()], "Correct or drop the row."
        if cells.name == "time" and re.search(r"\d[-/:]\d", text):
            remedy = "Write all times as seconds, or all as 2024-12-31T23:59:59.5."
        elif ("," if decimal == "." else ".") in text:
            other = 'commas, pass decimal=","' if decimal == "." else 'points, pass decimal="."'
            remedy = f"Save it without thousands separators; for decimal {other}."
        raise ValueError(
            f"Line {bad.idxmax()} of {path}: {cells.name} is {text[:40]!r}, not "
            f"{'a date' if dated else 'a plain finite number'}. {remedy}"
        )
    return values.to_numpy()


def _scales(units: list[str], path: Path) -> np.ndarray:
    """The factors from the coordinates' units to metres. One unknown unit for all is left as it is."""
    if all(unit in _METRES for unit in units):
        return np.array([_METRES[unit] for unit in units])
    if len({unit or "m" for unit in units}) > 1:
        raise ValueError(
            f"In {path}, the coordinates have the units {units}. Give each one, such as m or mm."
        )
    return np.ones(len(units))


def _sweeps(times: np.ndarray, path: Path) -> np.ndarray:
    """A number for each row's scan, in a file without frames."""
    stamps = np.unique(times)
    steps = np.diff(stamps)
    if len(steps) < 10 or (step := np.median(steps)) > _FASTEST_SCAN:
        return times
    if not (pauses := steps > _PAUSE * step).any():
        raise ValueError(
            f"In {path}, the time stamps are {step:.2g} apart, as if each beam had its own. Add a column "
            "frame that numbers the scans."
        )
    return np.searchsorted(stamps[1:][pauses], times, side="right")


def _lacks_units_digit(stamp: str) -> bool:
    """Whether a number is written like 1.7E+09, as a spreadsheet rounds it."""
    match = re.fullmatch(r"[-+]?\d[.,]?(\d*)[eE]\+?(\d+)", stamp)
    return match is not None and int(match[2]) > len(match[1])


def _refuse_days(times: np.ndarray, path: Path) -> None:
    """Refuse stamps without a unit that look like a spreadsheet's dates."""
    steps = np.diff(np.unique(times))
    if (
        len(steps)
        and _DAY_NUMBERS[0] < times.min()
        and times.max() < _DAY_NUMBERS[1]
        and steps.max() < _SLOWEST_IN_DAYS
    ):
        raise ValueError(
            f"In {path}, the times start at {times.min():.15g} and are {np.median(steps):.2g} apart, like a "
            "spreadsheet's day numbers. Name the column time (days), or time (s) if they are seconds."
        )


def _in_order(
    times: np.ndarray, frames: np.ndarray, rounded: bool, path: Path
) -> tuple[np.ndarray, np.ndarray]:
    """The time at which each scan starts, and the place of each row's scan.

    :param rounded: Whether the stamps have lost digits, so that equal ones may be of different times.
    """
    import pandas as pd

    spans = pd.Series(times).groupby(frames).agg(["min", "max"]).sort_values(["min", "max"], kind="stable")
    starts, ends = spans.to_numpy().T
    for k in np.flatnonzero(np.where(starts[:-1] == starts[1:], rounded, ends[:-1] > ends[1:]))[:1]:
        raise ValueError(
            f"In {path}, frame {spans.index[k + 1]:.15g} at time {starts[k + 1]:.15g} does not follow frame "
            f"{spans.index[k]:.15g}, which lasts from {starts[k]:.15g} to {ends[k]:.15g}. A spreadsheet may "
            "have rounded the times: save them with all digits. If frame numbers repeat, or such frames are "
            "one scan, drop the column frame."
        )
    return starts, spans.index.get_indexer(frames)


def read_scans(path: str | PathLike[str], *, decimal: str = ".", encoding: str = "utf-8-sig") -> Recording:
    """Read rows with the columns ``time``, ``x``, ``y`` and optionally ``z`` and ``frame``.

    Points with the same ``frame``, or else the same ``time``, are one scan. Frames may share a time. Rows
    without any coordinate are beams without a return, and are left out. Times are numbers or ISO 8601 dates.
    Units may stand in the names, as in ``x_mm`` or ``time (days)``, or in a row below them, and the values
    are then converted to metres and seconds.

    :param path: A CSV file, which may end in ``.gz``.
    :param decimal: The decimal mark.
    :param encoding: The text's encoding.
    :return: The ``times``, ``dt`` and ``scans``, and any further ``columns``.
    :raises ValueError: If the file cannot be read without a guess. The message names the line and the remedy.
    """
    path = Path(path)
    if decimal not in (".", ","):
        raise ValueError(f'decimal must be "." or ",", not {decimal!r}.')
    try:
        with (gzip.open if path.suffix == ".gz" else open)(path, "rt", encoding=encoding) as file:
            table, units = _cells(str(file.read()), path)
    except UnicodeError as error:
        raise ValueError(
            f"{path} is not {encoding} text ({error}). Save it as CSV in UTF-8, or pass encoding=."
        ) from None

    # A sheet for a planar scanner may keep the column z, empty.
    axes = [axis for axis in _AXES if axis in table and (axis != "z" or (table["z"] != "").any())]
    times = _numbers(table["time"], decimal, path)
    if not _DATE.match(table["time"].iloc[0]):
        if not units["time"]:
            _refuse_days(times, path)
        times = times * _SECONDS.get(units["time"], 1)
    frames = _numbers(table["frame"], decimal, path) if "frame" in table else _sweeps(times, path)
    rounded = bool(table["time"].drop_duplicates().map(_lacks_units_digit).any())
    starts, places = _in_order(times, frames, rounded, path)
    returned = ~table[axes].apply(lambda column: column.str.lower().isin(_NO_RETURN)).all(axis=1).to_numpy()
    table, places = table[returned], places[returned]
    order, cuts = places.argsort(kind="stable"), np.bincount(places, minlength=len(starts)).cumsum()[:-1]

    def by_scan(values: np.ndarray) -> list[Tensor]:
        return list(torch.from_numpy(values[order]).tensor_split(cuts.tolist()))

    points = np.stack([_numbers(table[axis], decimal, path) for axis in axes], -1)
    recording = Recording(
        torch.tensor(starts, device="cpu"), by_scan(points * _scales([units[a] for a in axes], path))
    )
    columns: dict[str, list[Tensor] | list[np.ndarray]] = {}
    for name, cells in table.drop(columns=["time", "frame", *_AXES], errors="ignore").items():
        values = _floats(cells, decimal)
        numeric = (values.notna() | cells.str.lower().isin(_NO_RETURN)).all()
        columns[name] = by_scan(values.to_numpy()) if numeric else np.split(cells.to_numpy(str)[order], cuts)
    recording.columns = columns
    return recording
