"""Measure pairs of a detection and an object, and match them."""
