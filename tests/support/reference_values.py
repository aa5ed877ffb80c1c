"""The three box pairs for which reference values are tabulated: overlapping, disjoint, nested."""

import numpy as np

A = np.array([[1, 1, 5, 4], [0, 0, 2, 1], [0, 0, 8, 5]], float)
B = np.array([[1.5, 0.25, 5.25, 4.25], [3, 2, 6, 6], [2, 1, 4, 4]])
NINE_DIGITS = {"rtol": 1e-8, "atol": 1e-12}
