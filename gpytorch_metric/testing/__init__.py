"""Checks to run on a space or a model of your own."""

from .models import check_model
from .spaces import CHECKS, check_space

__all__ = ["CHECKS", "check_model", "check_space"]
