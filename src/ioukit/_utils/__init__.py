"""Utilities that know nothing of shapes or back ends."""
