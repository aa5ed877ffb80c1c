"""Store a release's pickles and state: `python -m tests.stored.store_objects DIRECTORY`.

Run it with the release installed. It uses documented names only, and records what that release
computes from each object, which every later release must reproduce.
"""

import io
import json
import pickle
import sys
from pathlib import Path

import numpy as np
import torch

import ioukit as ik
from tests.stored import probes


def build_measures():
    return {
        **{name: x for name, x in vars(ik).items() if isinstance(x, ik.Measure)},
        "mpdiou": ik.mpdiou.using(image_size=(20, 15)),
        "gated_ciou": ik.ciou.using(gate=0.5),
        "kld_with_tau": ik.kld.using(tau=2),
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
    metrics["masks"] = ik.AveragePrecision(iou_type="segm")
    metrics["masks"].update(*probes.make_mask_batch())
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


def build_lvis_result():
    image = {"id": 1, "neg_category_ids": [2], "not_exhaustive_category_ids": [1]}
    record = {"image_id": 1, "category_id": 1, "bbox": [0, 0, 40, 40]}
    ground_truth = {
        "images": [image],
        "categories": [{"id": i, "name": x, "frequency": x} for i, x in enumerate("rcf", 1)],
        "annotations": [record | {"id": 1, "area": 1600}],
    }
    detections = [record | {"category_id": i, "score": 0.5} for i in (1, 2, 3)]
    return ik.evaluate(ground_truth, [*detections, record | {"bbox": [0, 0, 9, 9], "score": 0.9}])


def build_diagnoses():
    detections, ground_truth = probes.make_batch()
    thresholds = {0: 0.7, 1: 0.5}
    results = {
        "coco": ik.evaluate(ground_truth, detections),
        "class_thresholds": ik.evaluate(ground_truth, detections, thresholds=thresholds),
        "masks": ik.evaluate(*probes.make_mask_batch()[::-1], iou_type="segm"),
        "lvis": build_lvis_result(),
    }
    shifted = [x | {"boxes": np.add(x["boxes"], 1)} for x in detections]
    comparison = ik.compare_results(results["coco"], ik.evaluate(ground_truth, shifted))
    return {"results": results, "matches": results["coco"].matches(), "comparison": comparison}


def build_torchmetrics():
    from ioukit.compat.torchmetrics import MeanAveragePrecision

    metric = MeanAveragePrecision(class_metrics=True)
    batch = [{name: torch.tensor(x) for name, x in xs[0].items()} for xs in probes.make_batch()]
    metric.update(*([x] for x in batch))
    return metric


class Head(torch.nn.Module):
    def forward(self, boxes, scores):
        outputs = [
            ik.ciou.loss(boxes[:3], boxes[3:]),
            ik.nms(boxes, scores, 0.3, measure=ik.diou.using(beta=0.6)),
        ]
        if hasattr(ik, "padded_nms"):  # version 1 lacks it, and cannot export a modifier
            outputs.append(ik.nms(boxes, scores, 0.3, measure=ik.inner("iou", ratio=0.7)))
            outputs += ik.padded_nms(boxes[None], scores[None, :, None], max_keep=4)
        return outputs


def store_program(directory):
    """Return what the program computes."""
    program = torch.export.export(Head(), (torch.rand(6, 4), torch.rand(6)))
    for node in program.graph.nodes:  # these hold local paths
        node.meta.pop("stack_trace", None)
    stream = io.BytesIO()
    torch.export.save(program, stream)
    (directory / "program.pt2").write_bytes(stream.getvalue())
    return probes.probe_program(program)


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
        "diagnoses": build_diagnoses,
        "torchmetrics": build_torchmetrics,
        "retinanet": build_retinanet,
        "transformers_hook": build_yolos,
        "ultralytics": build_yolo,
    }
    expected = {"program": store_program(directory)}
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
