"""Compiled loops over binary masks. Importing these modules imports Numba."""
