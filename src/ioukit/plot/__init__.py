"""Plots of measures, losses and box regression.

Each function draws on the Matplotlib axes `ax` and returns them. Without `ax`, it creates a pyplot
figure. `ioukit.plot.figures` has the commands' complete figures, which do not need pyplot.
"""

from ioukit.plot._losses import correlation, landscape, same_distance, scale
from ioukit.plot._pair import pair, table
from ioukit.plot._regression import convergence, surface, trajectories
from ioukit.plot._style import colour

__all__ = [
    "colour",
    "convergence",
    "correlation",
    "landscape",
    "pair",
    "same_distance",
    "scale",
    "surface",
    "table",
    "trajectories",
]
