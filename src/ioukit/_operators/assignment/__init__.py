"""Matching and label assignment."""

from ioukit._operators.assignment.association import match_boxes
from ioukit._operators.assignment.containment import contains_points
from ioukit._operators.assignment.hungarian import match_hungarian
from ioukit._operators.assignment.task_aligned import assign_task_aligned

__all__ = ["assign_task_aligned", "contains_points", "match_boxes", "match_hungarian"]
