"""Mean average precision (mAP) by any measure, from files or from arrays."""

from ioukit._evaluation_options import ProtocolName
from ioukit.evaluation._comparison import Comparison, compare_results
from ioukit.evaluation._diagnose.confusion import ImageCounts
from ioukit.evaluation._diagnose.errors import ErrorMetrics
from ioukit.evaluation._evaluate import evaluate
from ioukit.evaluation._metric import AveragePrecision
from ioukit.evaluation._read.annotation_table import AnnotationTable
from ioukit.evaluation._read_annotations import read_annotations
from ioukit.evaluation._result import Evaluation, Matches, Summary

__all__ = [
    "AnnotationTable",
    "AveragePrecision",
    "Comparison",
    "ErrorMetrics",
    "Evaluation",
    "ImageCounts",
    "Matches",
    "ProtocolName",
    "Summary",
    "compare_results",
    "evaluate",
    "read_annotations",
]
