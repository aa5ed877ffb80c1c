"""Top-k selection, Hungarian matching and task-aligned assignment on NumPy arrays."""
