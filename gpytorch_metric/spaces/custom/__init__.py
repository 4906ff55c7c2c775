"""Metrics that the user brings."""

from .metric_space import MetricSpace
from .square_root import SquareRoot

__all__ = ["MetricSpace", "SquareRoot"]
