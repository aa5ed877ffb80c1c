"""Threshold searches on the CPU, through an R-tree."""
