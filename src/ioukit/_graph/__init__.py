"""Tracing, automatic differentiation and compiler passes. Independent of shapes and back ends."""
