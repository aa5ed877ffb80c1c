"""AveragePrecision in a training loop."""

import io
import json
import os
import pickle
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from torchvision.tv_tensors import BoundingBoxes

import ioukit as ik
from tests.support.coco_scenes import (
    approximate_summary,
    convert_to_arrays,
    generate_coco,
    make_single_image,
    run_pycocotools,
)

INPUTS = generate_coco(7, images=21)


def build_metric(shard=slice(None), ids=False, **settings):
    metric = ik.AveragePrecision(fmt="xywh", **settings)
    metric.update(*[images[shard] for images in convert_to_arrays(*INPUTS, ids)])
    return metric


def test_batches_of_tensors_equal_pycocotools():
    metric = ik.AveragePrecision(fmt="xywh")
    preds, target = (
        [{key: torch.tensor(x) for key, x in image.items()} for image in images]
        for images in convert_to_arrays(*INPUTS)
    )
    for start in range(0, 21, 4):
        preds[start]["scores"] = preds[start]["scores"].bfloat16().requires_grad_()
        metric.update(preds[start : start + 4], target[start : start + 4])
        target[start]["boxes"].zero_()  # a loader may use its buffers again
    assert (
        metric.compute().summary
        == metric.compute().summary
        == approximate_summary(run_pycocotools(*INPUTS))
    )
    metric.reset()
    assert set(metric.compute().summary.values()) == {None}


def test_an_untrained_model_scores_0():
    metric, box = ik.AveragePrecision(), [[0, 0, 5, 5]]
    metric.update([{"boxes": box, "labels": [3], "scores": [1]}], [{"boxes": box, "labels": [0]}])
    assert metric.compute().summary["AP"] == 0


def test_states_merge():
    expected = build_metric().compute().to_dict()
    merged = build_metric(slice(8)).merge(build_metric(slice(0)), build_metric(slice(8, None)))
    assert merged.compute().to_dict() == expected
    overlapping = build_metric(slice(5, None), ids=True).merge(build_metric(slice(8), ids=True))
    expected["counts"]["images_repeated"] = 3
    assert overlapping.compute().to_dict() == expected
    with pytest.raises(ValueError, match="same measure"):
        build_metric().merge(build_metric(measure="giou"))
    with pytest.raises(ValueError, match="every target or none"):
        build_metric().merge(build_metric(ids=True))


def test_state_dict_round_trips():
    metric = build_metric(ids=True, measure=ik.ciou.using(gate=0.5), max_detections=None)
    expected = metric.compute().to_dict()
    assert pickle.loads(pickle.dumps(metric)).compute().to_dict() == expected
    saved = io.BytesIO()
    torch.save(metric.state_dict(), saved)
    saved.seek(0)
    for state in torch.load(saved), json.loads(json.dumps(metric.state_dict())):
        metric.reset()
        metric.load_state_dict(state)
        assert metric.compute().to_dict() == expected


def test_an_unversioned_state_loads():
    metric, box = ik.AveragePrecision(), [[0, 0, 4, 4]]
    preds = [{"boxes": box, "labels": [1], "scores": [0.5]}]
    metric.load_state_dict({"fmt": "xyxy", "preds": preds, "target": preds})
    assert metric.compute().summary["AP"] == 1


def test_a_missing_reset_is_detected_by_ids():
    with pytest.raises(ValueError, match="Call reset"):
        build_metric(ids=True).update(*convert_to_arrays(*INPUTS, ids=True))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"scores": [np.nan]}, r"preds\[1\], row 0: expected a score"),
        ({"boxes": np.ma.masked_equal([[0, 0, 1, 2]], 2)}, "masked entries"),
        ({"boxes": [np.ma.masked_equal([0, 0, 1, 2], 2)]}, "masked entries"),
        ({"labels": np.ma.masked_equal([0], 0)}, "masked entries"),
        ({"boxes": [0, 0, 1, 1]}, "one row for each shape"),
        ({"boxes": BoundingBoxes([[0, 0, 1, 1]], format="XYWH", canvas_size=(9, 9))}, "Use 'xywh'"),
        ({"scores": [1, 1]}, r"preds\[1\]\['scores'\] must have shape \(1,\)"),
        ({"labels": [0.5]}, "integers or strings"),
        ({"labels": ["cat"]}, "all numbers or all strings"),
    ],
)
def test_a_bad_batch_changes_nothing(change, message):
    metric, image = ik.AveragePrecision(), {"boxes": [[0, 0, 1, 1]], "labels": [0], "scores": [1]}
    with pytest.raises((ValueError, TypeError), match=message):
        metric.update([image, image | change], [image, image])
    assert metric.state_dict()["target"] == []


RANK_SCRIPT = """
import datetime, json, pickle, sys
import torch.distributed as dist
rank, directory = int(sys.argv[1]), sys.argv[2]
store = dist.FileStore(directory + "/store", 2)
timeout = datetime.timedelta(seconds=120)
dist.init_process_group("gloo", store=store, rank=rank, world_size=2, timeout=timeout)
metrics = pickle.load(open(f"{directory}/{rank}.pickle", "rb"))
results = [x.compute() for x in metrics] + [metrics[0].compute(gather=False)]
print(json.dumps([x.to_dict() for x in results]))
dist.barrier()
dist.destroy_process_group()
"""


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="names Linux's loopback interface")
def test_two_ranks_give_one_process_result(tmp_path):
    expected, all_images, no_images = build_metric().compute().to_dict(), slice(None), slice(0)
    assert (
        build_metric(slice(0, None, 2)).merge(build_metric(slice(1, None, 2))).compute().to_dict()
        != expected
    )
    cases = [
        (build_metric(slice(0, None, 2)), build_metric(slice(1, None, 2))),
        (build_metric(slice(5)), build_metric(slice(5, None))),
        (build_metric(all_images), build_metric(no_images)),
        (build_metric(no_images), build_metric(all_images)),
        (build_metric(slice(10, None), ids=True), build_metric(slice(11), ids=True)),
    ]
    environment = os.environ | {
        "GLOO_SOCKET_IFNAME": "lo",
        "PYTHONPATH": str(Path(ik.__file__).parent.parent),
    }
    ranks = []
    for rank, metrics in enumerate(zip(*cases, strict=True)):
        (tmp_path / f"{rank}.pickle").write_bytes(pickle.dumps(metrics))
        command = [sys.executable, "-c", RANK_SCRIPT, str(rank), tmp_path]
        ranks.append(subprocess.Popen(command, stdout=subprocess.PIPE, env=environment))
    outputs = [process.communicate()[0] for process in ranks]
    for selected, output in zip(cases[0], outputs, strict=True):
        repeated = expected | {"counts": expected["counts"] | {"images_repeated": 1}}
        assert json.loads(output) == [expected] * 4 + [repeated, selected.compute().to_dict()]


def test_an_inverted_prediction_is_false_and_an_inverted_target_is_an_error():
    metric = ik.AveragePrecision()
    target, preds = make_single_image([[0, 0, 9, 9]], [[9, 0, 0, 9], [0, 0, 9, 9]])
    metric.update(preds, target)
    assert metric.compute().summary["AP"] == 0.5
    with pytest.raises(ValueError, match=r"target\[0\], row 0: .*negative size"):
        metric.update(preds, preds)


def test_merge_is_commutative_when_an_image_without_objects_repeats():
    def build(detections):
        metric = ik.AveragePrecision()
        for image_id, boxes in enumerate([([[0, 0, 9, 9]],) * 2, ([], detections)]):
            target, preds = make_single_image(*boxes)
            metric.update(preds, [target[0] | {"image_id": image_id}])
        return metric

    inputs = [], [[0, 0, 5, 5]]
    forward, backward = (build(a).merge(build(b)).compute() for a, b in (inputs, inputs[::-1]))
    assert forward.to_dict() == backward.to_dict()


def test_an_unversioned_state_keeps_the_limit_of_100_until_reset():
    boxes = np.array([0, 0, 8, 8]) + 10 * np.arange(150)[:, None]
    target, preds = make_single_image(boxes, boxes)
    metric, restored = ik.AveragePrecision(), ik.AveragePrecision()
    metric.load_state_dict({"fmt": "xyxy", "preds": preds, "target": target})
    restored.load_state_dict(metric.state_dict())
    for copy in metric, restored, pickle.loads(pickle.dumps(metric)):
        assert copy.compute().counts == {"detections_over_limit": 50}
    metric.reset()
    metric.update(preds, target)
    assert metric.compute().summary["AP"] == 1
