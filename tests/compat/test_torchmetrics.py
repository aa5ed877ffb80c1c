"""`ioukit.compat.torchmetrics`, against torchmetrics' own class."""

import io
import pickle
import sys

import numpy as np
import pytest
import torch
import torchmetrics
from torchmetrics.detection import MeanAveragePrecision as ReferenceMetric

import ioukit as ik
from ioukit.compat.torchmetrics import MeanAveragePrecision
from tests.support.ranks import start_python, wait_for_success


def generate_images(seed=0, image_count=12):
    """Integer corners, tied scores, crowds, all three sizes and an image without detections."""
    rng, grid = np.random.default_rng(seed), torch.arange(160)

    def make_image(boxes, labels, **columns):
        image = {"boxes": boxes.astype(np.float32), "labels": labels, **columns}
        image = {key: torch.from_numpy(x) for key, x in image.items()}
        left, top, right, bottom = image["boxes"].T[..., None, None]
        x, y = (
            (2 * grid - left - right) / (right - left),
            (2 * grid[:, None] - top - bottom) / (bottom - top),
        )
        return image | {"masks": x**2 + y**2 < 1}

    preds, target = [], []
    for index in range(image_count):
        corners, labels = rng.integers(0, 20, (4, 2)), rng.choice([1, 4, 7], 4)
        boxes = np.hstack([corners, corners + rng.integers(20, 130, (4, 1))])
        target.append(make_image(boxes, labels, iscrowd=(rng.random(4) < 0.15).astype(int)))
        rows = rng.integers(4, size=8 * (index != 3))
        labels = np.where(rng.random(len(rows)) < 0.2, rng.choice([1, 9]), labels[rows])
        boxes = boxes[rows] + rng.integers(-8, 9, (len(rows), 4))
        preds.append(make_image(boxes, labels, scores=rng.integers(1, 9, len(rows)) / 8))
    return preds, target


PREDS, TARGET = generate_images()


def compute_metric(metric, preds=PREDS, target=TARGET):
    for start in range(0, len(preds), 5):
        metric.update(preds[start : start + 5], target[start : start + 5])
    return metric.compute()


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"box_format": "xywh", "class_metrics": True},
        {"average": "micro"},
        {"iou_thresholds": [0.3, 0.75], "rec_thresholds": [0.1, 0.5]},
        {"max_detection_thresholds": [100, 2, 3], "extended_summary": True},
        {"iou_type": "segm", "class_metrics": True, "extended_summary": True},
        {"iou_type": ("bbox", "segm")},
    ],
    ids=str,
)
def test_results_equal_torchmetrics(options):
    expected = compute_metric(ReferenceMetric(**options))
    torch.testing.assert_close(compute_metric(MeanAveragePrecision(**options)), expected)


def test_a_class_without_ground_truth_keeps_its_rank():
    preds = [x | {"labels": x["labels"] % 9} for x in PREDS]
    assert any(0 in x["labels"] for x in preds)
    options = {"class_metrics": True, "extended_summary": True}
    expected = compute_metric(ReferenceMetric(**options), preds)
    torch.testing.assert_close(compute_metric(MeanAveragePrecision(**options), preds), expected)


def test_dropped_detections_give_a_warning():
    with pytest.warns(UserWarning, match="beyond max_detections"):
        compute_metric(MeanAveragePrecision(max_detection_thresholds=[1, 1, 1]))


def test_class_metrics_do_not_depend_on_the_average():
    macro, micro = (
        compute_metric(MeanAveragePrecision(class_metrics=True, average=x))
        for x in ("macro", "micro")
    )
    assert macro["map"] != micro["map"]
    assert macro["map_per_class"].tolist() == micro["map_per_class"].tolist()


def test_the_limit_stays_at_100():
    boxes = torch.tensor([[20.0 * i, 0, 20 * i + 9, 9] for i in range(200)])
    images = [{"boxes": boxes, "labels": torch.zeros(200, dtype=int), "scores": torch.ones(200)}]
    assert MeanAveragePrecision()(images, images)["map"] == pytest.approx(51 / 101)
    result = MeanAveragePrecision(max_detection_thresholds=[1, 150, 500])(images, images)
    assert [result[key] for key in ("map", "mar_150", "mar_500")] == [1, 0.75, 1]


def test_empty_inputs():
    empty = {"boxes": torch.tensor([]), "labels": torch.tensor([]), "scores": torch.tensor([])}
    for inputs in ([empty], TARGET[:1]), (PREDS[:1], [empty]), ([empty], [empty]):
        torch.testing.assert_close(MeanAveragePrecision()(*inputs), ReferenceMetric()(*inputs))
    with pytest.warns(UserWarning, match="before the ``update``"):
        assert MeanAveragePrecision(extended_summary=True).compute()["map"] == -1


def test_masks_in_an_image_without_ground_truth_are_false_positives():
    pred = {"masks": torch.ones(1, 4, 4, dtype=bool), "labels": torch.tensor([0])}
    preds = [pred | {"scores": torch.tensor([score])} for score in (0.5, 0.9)]
    target = [pred, {key: x[:0] for key, x in pred.items()}]
    assert MeanAveragePrecision(iou_type="segm")(preds, target)["map"] == 0.5


def test_measure_and_fmt():
    preds, target = (
        [x | {"boxes": ik.convert(x["boxes"], "xyxy", "polygon")} for x in images]
        for images in (PREDS, TARGET)
    )
    options = {"iou_thresholds": [0.71], "rec_thresholds": [0.11, 0.31]}
    actual = compute_metric(MeanAveragePrecision(**options, fmt="polygon"), preds, target)
    assert actual["map"] == compute_metric(ReferenceMetric(**options))["map"] > 0
    expected = ik.evaluate(TARGET, PREDS, "diou", thresholds=0.71, recall_points=[0.11, 0.31])
    by_diou = compute_metric(MeanAveragePrecision(**options, measure=ik.diou))
    assert by_diou["map"] == pytest.approx(expected.summary["AP"])


def test_a_collection_shares_state_and_keeps_its_metrics_apart():
    options = {"iou": {}, "giou": {"measure": "giou"}, "xywh": {"box_format": "xywh"}}
    collection = torchmetrics.MetricCollection(
        {name: MeanAveragePrecision(**x) for name, x in options.items()}
    )
    result = compute_metric(collection)
    assert sorted(map(sorted, collection.compute_groups.values())) == [["giou", "iou"], ["xywh"]]
    expected = {x: compute_metric(MeanAveragePrecision(**options[x]))["map"] for x in options}
    assert {name: result[f"{name}_map"] for name in options} == expected
    assert len({x.item() for x in expected.values()}) == 3


def test_forward_returns_the_batch_and_accumulates():
    metric, target = MeanAveragePrecision(), [x | {"image_id": 7} for x in TARGET]
    for batch in slice(5), slice(5, None):
        expected = compute_metric(MeanAveragePrecision(), PREDS[batch], TARGET[batch])
        torch.testing.assert_close(metric(PREDS[batch], target[batch]), expected)
    torch.testing.assert_close(metric.compute(), compute_metric(MeanAveragePrecision()))
    metric.reset()
    assert metric.batches == []


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_state_survives_moves_casts_and_checkpoints(device):
    if device == "cuda" and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")
    metric = MeanAveragePrecision(iou_type=("bbox", "segm"), compute_with_cache=False).to(device)
    inputs = ([{k: v.to(device) for k, v in x.items()} for x in side] for side in (PREDS, TARGET))
    expected = compute_metric(metric, *inputs)
    torch.testing.assert_close(metric.to(device, torch.float16).compute(), expected)
    torch.testing.assert_close(metric.set_dtype(torch.bfloat16).compute(), expected)
    metric.persistent(True)
    buffer = io.BytesIO()
    torch.save(metric.state_dict(), buffer)
    restored, other = MeanAveragePrecision(iou_type=("bbox", "segm")), MeanAveragePrecision()
    for x in restored, other:
        x.load_state_dict(torch.load(io.BytesIO(buffer.getvalue()), weights_only=True))
        x.update([], [])
    assert b"ioukit._" not in pickle.dumps(metric)
    for copy in restored, metric.clone(), pickle.loads(pickle.dumps(metric)):
        torch.testing.assert_close(copy.compute(), expected)
    with pytest.raises(ValueError, match="must hold the formats"):
        other.compute()


def test_a_custom_sync_function_gathers_the_images():
    other = MeanAveragePrecision()
    other.update(PREDS[1::2], TARGET[1::2])
    metric = MeanAveragePrecision(
        dist_sync_fn=lambda x, group: [x, *other.batches], distributed_available_fn=lambda: True
    )
    actual = compute_metric(metric, PREDS[::2], TARGET[::2])
    torch.testing.assert_close(actual, compute_metric(MeanAveragePrecision()))


RANK_SCRIPT = """
import pickle, sys
from pathlib import Path
import ioukit.compat.torchmetrics
from tests.support.ranks import fork_two_ranks
with fork_two_ranks(directory := Path(sys.argv[1])) as rank:
    path = directory / f"{rank}.pickle"
    path.write_bytes(pickle.dumps([x.compute() for x in pickle.loads(path.read_bytes())]))
"""


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="names Linux's loopback interface")
def test_two_ranks_give_one_process_result(tmp_path):
    shards = [
        (slice(0, None, 2), slice(2), slice(0)),
        (slice(1, None, 2), slice(2, None), slice(None)),
    ]
    for rank, selections in enumerate(shards):
        metrics = [MeanAveragePrecision(iou_type=("bbox", "segm")) for _ in selections]
        for metric, selection in zip(metrics, selections, strict=True):
            for pred, target in zip(PREDS[selection], TARGET[selection], strict=True):
                metric.update([pred], [target])
        (tmp_path / f"{rank}.pickle").write_bytes(pickle.dumps(metrics))
    wait_for_success([start_python(tmp_path, "-W", "ignore", "-c", RANK_SCRIPT, tmp_path)])
    expected = compute_metric(ReferenceMetric(iou_type=("bbox", "segm")))
    for rank in range(2):
        actual = pickle.loads((tmp_path / f"{rank}.pickle").read_bytes())
        torch.testing.assert_close(actual, [expected] * 3)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"box_format": "ltrb"}, "box_format must be one of"),
        ({"box_format": "xywh", "fmt": "kitti"}, "box_format or fmt, not both"),
        ({"iou_type": ("bbox", "keypoints")}, "iou_type must be one of"),
        ({"iou_type": "keypoints", "measure": "oks"}, "iou_type must be one of"),
        ({"iou_type": ()}, "iou_type must be one of"),
        ({"average": "weighted"}, "average must be one of"),
        ({"max_detection_thresholds": [100]}, "must be three integers"),
        ({"iou_thresholds": [50]}, "thresholds must be finite and at most 1"),
        ({"iou_type": "segm", "measure": "ciou"}, "ciou"),
    ],
)
def test_invalid_arguments(options, message):
    with pytest.raises(ValueError, match=message):
        MeanAveragePrecision(**options)


def test_an_invalid_batch_is_not_stored():
    metric = MeanAveragePrecision()
    with pytest.raises(TypeError, match="must be integers; got strings"):
        metric.update(PREDS[:1], [TARGET[0] | {"labels": ["cat"] * 4}])
    with pytest.raises(ValueError, match="one dict for each image"):
        metric.update(PREDS[:1], TARGET)
    assert metric.batches == []
