import pytest

import ioukit as ik
from tests.support.annotation_files import (
    DETECTIONS,
    OBJECTS,
    make_arrays,
)


@pytest.fixture(scope="module")
def expected():
    summary = ik.evaluate(make_arrays(OBJECTS), make_arrays(DETECTIONS)).summary
    assert 0 < summary["AP"] < summary["AP50"] < 1
    return pytest.approx(summary)
