"""The geometry that formulas use. Each shape class implements `Shape` in its own module."""
