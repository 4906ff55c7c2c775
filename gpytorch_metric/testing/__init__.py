"""Checks to run on a space of your own."""

from .spaces import CHECKS, check_space

__all__ = ["CHECKS", "check_space"]
