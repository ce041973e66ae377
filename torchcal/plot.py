"""Figures. They need Matplotlib, from the `plot` extra."""

from .metrics.drawing import reliability_diagram

__all__ = ["reliability_diagram"]
