"""The checks of the exercises: one module for each chapter, each with a `check`."""

from .checking import Attempt, Checks

__all__ = ["Attempt", "Checks"]
