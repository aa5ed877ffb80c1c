"""Explain and compare results, from their matches."""
