"""Time and peak memory against other libraries. Run `python -m benchmarks` in the checkout."""
