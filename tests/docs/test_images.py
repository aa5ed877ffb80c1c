"""The images in the docs, and the script that generates them."""

import re
from pathlib import Path

from scripts import draw_images

ROOT = Path(__file__).parents[2]


def test_script_generates_every_image_in_the_docs():
    names = set(draw_images.IMAGE_NAMES)
    files = draw_images.IMAGE_DIRECTORY.iterdir()
    assert names == {path.name for path in files if path.suffix != ".txt"}
    pages = "".join(path.read_text("utf-8") for path in ROOT.glob("docs/*.md"))
    links = set(re.findall(r"\]\((\S+\.(?:png|gif|jpg))\)", pages))
    assert links <= {f"images/{name}" for name in names}


PAGE = """\
## Losses

| Work | ioukit | Fastest peer | Ratio |
| --- | --- | --- | --- |
| giou | 1 ms | torchvision | 2.5x |
| eiou | 1 ms | ik.ciou | 0.90x |
| ciou | 1 ms | Ultralytics | 0.80x |

| Change | Before | Ratio |
| --- | --- | --- |
| More images | 1 ms | 9.0x |

## On a GPU

| Work | ioukit | Ratio |
| --- | --- | --- |
| giou | 1 ms | 30x |
"""


def test_speed_chart_reads_only_ratios_to_cpu_peers():
    assert draw_images.read_speed_ratios(PAGE) == {"Losses": [2.5, 0.8]}


def test_speed_chart_can_be_drawn_from_the_benchmarks_page(tmp_path):
    assert draw_images.read_speed_ratios(draw_images.BENCHMARKS_PAGE.read_text("utf-8"))
    draw_images.draw_speed(tmp_path / "speed.png")
    assert (tmp_path / "speed.png").read_bytes().startswith(b"\x89PNG")
