"""The geometry that formulas use. Each shape class implements `Shape` in its own module."""

from ioukit._geometry.shape import Shape

__all__ = ["Shape"]
