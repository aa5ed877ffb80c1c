"""The papers' experiments, run on the library's own formulas."""
