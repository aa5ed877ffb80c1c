"""The example that fits freely rotated 3-D boxes."""

import re

import pytest

from examples import fit_3d


@pytest.mark.slow
def test_diou_fits_disjoint_boxes_and_iou_does_not(tmp_path, capsys):
    fit_3d.main(["--starts", "12", "--steps", "300", "--out", str(tmp_path / "fit.png")])
    percentages = dict(re.findall(r"(\w+) loss: (\d+)%", capsys.readouterr().out))
    assert int(percentages["DIoU"]) >= 90
    assert int(percentages["IoU"]) <= 25
    assert (tmp_path / "fit.png").read_bytes().startswith(b"\x89PNG")
