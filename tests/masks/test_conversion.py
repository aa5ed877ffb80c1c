"""Run lengths, polygons and boxes of masks, against pycocotools."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays

import ioukit as ik
from tests.support.masks import encode_uncompressed, make_masks, make_polygons


@pytest.fixture
def coco_mask():
    from pycocotools import mask

    return mask


def decode_counts(records):
    return [{"size": x["size"], "counts": x["counts"].decode()} for x in records]


@pytest.mark.parametrize("size", [(37, 45), (1, 9), (9, 1), (700, 1300)])
def test_run_lengths_and_boxes_equal_pycocotools(coco_mask, size):
    masks = make_masks(7, *size)
    expected = coco_mask.encode(np.asfortranarray(masks.transpose(1, 2, 0), np.uint8))
    for bitmaps in masks, masks.astype(np.uint8) * 255, torch.tensor(masks).float():
        assert ik.convert(bitmaps, "mask", "rle") == decode_counts(expected)
        assert (
            np.asarray(ik.bounding_box(bitmaps, "mask", "xywh")) == coco_mask.toBbox(expected)
        ).all()
    assert (ik.convert(expected, "rle", "mask") == masks).all()
    assert (ik.bounding_box(expected, "rle", "xywh") == coco_mask.toBbox(expected)).all()


@given(arrays(bool, array_shapes(min_dims=3, max_dims=3, min_side=0, max_side=6)))
def test_every_encoding_round_trips(masks):
    records = ik.convert(masks, "mask", "rle")
    assert ik.convert(encode_uncompressed(masks), "rle", "rle") == records
    assert ik.convert(records, "rle", "mask").tolist() == masks.tolist()
    assert (ik.bounding_box(records, "rle", "xyxy") == ik.bounding_box(masks, "mask", "xyxy")).all()


def test_one_mask_is_one_dict():
    record = ik.convert([[0, 1], [0, 1]], "mask", "rle")
    assert record == {"size": [2, 2], "counts": "22"}
    assert ik.convert(record, "rle", "mask").tolist() == [[False, True], [False, True]]
    assert ik.bounding_box(record, "rle", "cxcywh").tolist() == [1.5, 1, 1, 2]


def test_runs_of_length_zero_are_accepted():
    record = {"size": [2, 3], "counts": [1, 0, 0, 2, 0, 1, 2, 0]}
    assert ik.convert(record, "rle", "mask").T.ravel().tolist() == [0, 1, 1, 1, 0, 0]


@pytest.mark.parametrize("size", [(48, 64), (5, 3), (333, 500)])
def test_polygons_equal_pycocotools(coco_mask, size):
    rng = np.random.default_rng(0)
    objects = [make_polygons(rng, *size) for _ in range(400)]
    objects += [[[-3000, -2000, 9000, 7, 2, 5000]], [[1, 1, 1, 1, 1, 1]], [[0, 0, 3, 3, 2, 2]]]
    objects += [
        [rng.uniform(0, size[::-1], (300, 2)).ravel().tolist()]
    ]  # many crossings in a column
    expected = [coco_mask.merge(coco_mask.frPyObjects(x, *size)) for x in objects]
    assert ik.rasterize_polygons(objects, size[::-1]) == decode_counts(expected)


def test_polygons_in_every_nesting():
    flat = [1, 0, 3, 0, 3, 2, 1, 2]
    vertices = np.reshape(flat, (4, 2))
    polygons = [flat, np.array(flat), vertices, list(vertices), vertices[:, None]]
    first, *others, empty = ik.rasterize_polygons([*polygons, *([x] for x in polygons), []], (4, 3))
    assert ik.bounding_box(first, "rle", "xyxy").tolist() == [1, 0, 3, 2]
    assert others == [first] * 9
    assert not ik.convert(empty, "rle", "mask").any()
    assert ik.rasterize_polygons([], (4, 3)) == []


def test_normalized_polygons_are_refused():
    normalized = [0.1, 0.1, 0.9, 0.1, 0.5, 1]
    with pytest.raises(ValueError, match="must be in pixels of the 64 x 48 image"):
        ik.rasterize_polygons([normalized], (64, 48))
    assert len(ik.rasterize_polygons([normalized, [0, 0, 9, 0, 0, 9]], (64, 48))) == 2
    one_pixel = ik.rasterize_polygons([[0, 0, 1, 0, 1, 1, 0, 1]], (64, 48))
    assert ik.convert(one_pixel, "rle", "mask").sum() == 1


def test_degenerate_contours_and_parts_add_no_pixels():
    contour, triangle = np.array([[[1, 1]], [[5, 1]]]), [0, 0, 9, 0, 0, 9]
    masks = ik.rasterize_polygons([contour, [[1, 1, 5, 1], triangle], triangle], (64, 48))
    assert not ik.convert(masks[0], "rle", "mask").any()
    assert masks[1] == masks[2]


@pytest.mark.parametrize(
    ("polygon", "message"),
    [
        ([0, 0, 1, 1, 2], "flat list"),
        ([[0, 0], [1, 1], [2]], "flat list"),
        ([0, 0, 2, 2], "at least 6 numbers"),
        ([[0, 0, 2, 2], [1, 1, 2, 2]], "at least 6 numbers"),
        ([0, 0, 1, 1, 2, np.nan], "coordinates must be from"),
        ([0, 0, 1, 1, 2, 1e30], "coordinates must be from"),
        ([0, 0, 1e7, 1] * 2, "may cross 16,777,216"),
    ],
)
def test_invalid_polygons_name_the_record(polygon, message):
    with pytest.raises(ValueError, match=rf"polygons\[1\]: .*{message}"):
        ik.rasterize_polygons([[0, 0, 1, 1, 2, 0], polygon], (10**7, 3))


@pytest.mark.parametrize(
    ("record", "message"),
    [
        ({"size": [2, 2], "counts": [1, 2]}, "add up to 2 x 2 = 4; got 3"),
        ({"size": [2, 2], "counts": "12"}, "add up to 2 x 2 = 4; got 3"),
        ({"size": [2, 2], "counts": "15"}, "got at least 6"),
        ({"size": [2, 2], "counts": [5, -1]}, "list of integers"),
        ({"size": [2, 2], "counts": [1.5, 2.5]}, "list of integers"),
        ({"size": [2, 2], "counts": None}, "list of integers"),
        ({"size": [2, 2], "counts": "1 3"}, "invalid number at character 1 of '1 3'"),
        ({"size": [2, 2], "counts": "4é"}, "invalid number at character 1"),
        ({"size": [2, 2], "counts": "1P"}, "invalid number"),
        ({"size": [2, 2], "counts": "P" * 20 + "0"}, "invalid number"),
        ({"size": [2, 2], "counts": "1O"}, "negative run length"),
        ({"size": [4, 1], "counts": "4"}, r"height 2 and width 2, like masks\[0\]; got height 4"),
        ({"size": [2**16, 2**16], "counts": "4"}, "at most 2,147,483,647"),
        ({"size": [-2, -2], "counts": "4"}, "two integers"),
        ({"size": 4, "counts": "4"}, "two integers"),
        ({"counts": "4"}, "dict with 'size' and 'counts'"),
        ([0, 0, 1, 1, 2, 0], "ik.rasterize_polygons"),
    ],
)
def test_invalid_run_lengths_name_the_record(record, message):
    with pytest.raises((ValueError, TypeError), match=rf"masks\[1\].*{message}"):
        ik.convert([{"size": [2, 2], "counts": "4"}, record], "rle", "mask")


def test_decoding_past_the_limit_is_refused():
    record = {"size": [2**15, 2**15], "counts": [0, 2**30]}
    with pytest.raises(ValueError, match="at most 8,589,934,592 pixels"):
        ik.convert([record] * 9, "rle", "mask")
    assert ik.iou(record, record, fmt="rle") == 1


def parse_string(text):
    """Return the runs of a compressed string, or None if it is malformed."""
    runs, digits = [], []
    for code in text:
        if not 48 <= code < 112 or len(digits) == 7:
            return None
        digits.append((code - 48) % 32)
        if code < 80:
            value = sum(x * 32**i for i, x in enumerate(digits))
            value -= 32 ** len(digits) * (digits[-1] >= 16)
            runs.append(value + (runs[-2] if len(runs) > 2 else 0))
            digits = []
    return None if digits or min(runs, default=0) < 0 else runs


STRINGS = st.one_of(
    st.binary(max_size=20),
    st.lists(st.integers(47, 112), max_size=20).map(bytes),
    st.lists(st.sampled_from(b"00123456NOPQ"), max_size=20).map(bytes),
)


@given(STRINGS, st.integers(1, 5), st.sampled_from([0, 0, 0, -1, 1]))
def test_fuzzed_strings_decode_correctly_or_are_refused(text, height, size_error):
    runs = parse_string(text)
    total = min(sum(runs or [4]), 10**5)
    height = height if total % height == 0 else 1
    size = [height, max(total // height + size_error, 0)]
    # The neighbours would show a read or a write outside the record's own range.
    neighbour = {"size": size, "counts": [0, size[0] * size[1]]}
    records = [neighbour, {"size": size, "counts": text}, neighbour]
    if runs is None or sum(runs) != size[0] * size[1]:
        with pytest.raises(ValueError, match=r"masks\[1\]"):
            ik.convert(records, "rle", "mask")
        return
    masks = ik.convert(records, "rle", "mask")
    assert masks[1].T.ravel().tolist() == np.repeat(np.arange(len(runs)) % 2, runs).tolist()
    assert masks[::2].all()


@pytest.mark.slow
def test_no_index_is_out_of_bounds(tmp_path):
    """Numba checks indices only if it is told to when it compiles, so the cache must be empty."""
    environment = os.environ | {"NUMBA_BOUNDSCHECK": "1", "IOUKIT_CACHE_DIR": str(tmp_path)}
    selection = "fuzzed or round_trips or name_the_record or polygons_equal"
    command = [sys.executable, "-m", "pytest", "-q", str(Path(__file__).parent), "-k", selection]
    process = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert process.returncode == 0, process.stdout


def test_unsupported_conversions_name_the_alternative():
    with pytest.raises(ValueError, match="Apply a threshold"):
        ik.convert([[0.0, 0.3]], "mask", "rle")
    with pytest.raises(ValueError, match="bounding_box"):
        ik.convert([[0, 1]], "mask", "xyxy")
    with pytest.raises(ValueError, match="rasterize_polygons"):
        ik.convert([[0, 0], [1, 1], [2, 0]], "polygon", "mask")
    with pytest.raises(ValueError, match="axis-aligned"):
        ik.bounding_box([[0, 1]], "mask", "cxcywh_rad_cw")


@pytest.mark.cuda
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
def test_cuda_masks_convert_as_arrays_do():
    masks = make_masks(7)
    tensor = torch.tensor(masks, device="cuda")
    assert ik.convert(tensor, "mask", "rle") == ik.convert(masks, "mask", "rle")
    boxes = ik.bounding_box(tensor, "mask", "xyxy")
    assert boxes.is_cuda
    assert boxes.tolist() == ik.bounding_box(masks, "mask", "xyxy").tolist()
