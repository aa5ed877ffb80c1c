"""Store a release's pickles and state: `python -m tests.stored.store_objects DIRECTORY`.

Run it with the release installed. It uses documented names only, and records what that release
computes from each object, which every later release must reproduce.
"""

import json
import pickle
import sys
from pathlib import Path

import torch

import ioukit as ik
from tests.stored import probes


def build_measures():
    return {
        **{name: x for name, x in vars(ik).items() if isinstance(x, ik.Measure)},
        "mpdiou": ik.mpdiou.using(image_size=(20, 15)),
        "gated_ciou": ik.ciou.using(gate=0.5),
        "alpha_giou": ik.alpha("giou", power=2),
        "inner_focaler_diou": ik.inner(ik.focaler(ik.diou.using(beta=0.6)), ratio=0.7),
        "decorated": probes.weighted_overlap.using(scale=0.25),
        "wrapped": ik.measure(probes.compute_dice, low=0, disjoint_max=0),
    }


def build_modules():
    wise = ik.nn.WiseIoULoss(version=3, momentum=0.1)
    wise(probes.PREDICTIONS, probes.TARGETS)
    return {
        "siou": ik.nn.IoULoss("siou", reduction="sum"),
        "log_giou": ik.nn.IoULoss(ik.inner("giou", ratio=0.8), fmt="xywh", mode="log"),
        "wise": wise.eval(),
    }


def build_metrics():
    metrics = {
        "default": ik.AveragePrecision(),
        "voc": ik.AveragePrecision("giou", protocol="voc12", thresholds=[0.5, 0.7]),
    }
    for metric in metrics.values():
        metric.update(*probes.make_batch())
    return metrics


def build_results():
    detections, ground_truth = probes.make_batch()
    triangles = [{"boxes": [[[0, 0], [8, 0], [0, 8]]], "labels": [0], "scores": [0.5]}]
    quadrilaterals = [{"boxes": [[[0, 0], [8, 0], [5, 5], [0, 8]]], "labels": [0]}]
    results = {
        "coco": ik.evaluate(ground_truth, detections),
        "voc": ik.evaluate(ground_truth, detections, "diou", protocol="voc07"),
        "polygon": ik.evaluate(quadrilaterals, triangles, fmt="polygon"),
    }
    assert results["voc"].per_class  # stores the cached property too
    return results


def build_retinanet():
    from torchvision.models import detection

    from ioukit.compat.torchvision import set_loss

    backbone = torch.nn.Conv2d(3, 2, 8, 8)
    backbone.out_channels = 2
    anchors = detection.anchor_utils.AnchorGenerator(((16,),), ((1.0,),))
    model = detection.RetinaNet(backbone, 2, 32, 32, anchor_generator=anchors)
    set_loss(model, "siou")
    return model


def build_yolos():
    import transformers

    from ioukit.compat.transformers import set_loss, set_matcher

    config = transformers.YolosConfig(
        hidden_size=4,
        num_attention_heads=1,
        num_hidden_layers=1,
        intermediate_size=4,
        image_size=[32, 32],
        patch_size=8,
        num_detection_tokens=6,
        num_labels=2,
    )
    model = transformers.YolosForObjectDetection(config)
    set_loss(model, "eiou")
    set_matcher(model, "diou")
    return model.loss_function


def build_yolo():
    from ioukit.compat.ultralytics import set_assigner, set_loss

    model = probes.build_yolo()
    set_loss(model, ik.nn.WiseIoULoss())
    set_assigner(model, "diou")
    model.criterion = model.init_criterion()
    return model


def store_objects(directory):
    torch.manual_seed(0)
    builders = {
        "measures": build_measures,
        "modules": build_modules,
        "metrics": build_metrics,
        "results": build_results,
        "retinanet": build_retinanet,
        "transformers_hook": build_yolos,
        "ultralytics": build_yolo,
    }
    expected = {}
    for name, build in builders.items():
        content = pickle.dumps(build())
        (directory / f"{name}.pickle").write_bytes(content)
        expected[name] = probes.PROBES[name](pickle.loads(content))
    torch.save(build_modules()["wise"].state_dict(), directory / "wise_state.pt")
    state = build_metrics()["default"].state_dict()
    (directory / "metric_state.json").write_text(json.dumps(state))
    (directory / "expected.json").write_text(json.dumps(expected))


if __name__ == "__main__":
    store_objects(Path(sys.argv[1]))
