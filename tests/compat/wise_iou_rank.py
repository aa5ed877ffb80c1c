"""The ranks of test_distributed.py. Rank 1 has no boxes, except in the LayerDrop case."""

import json
import sys
from functools import partial
from pathlib import Path
from unittest import mock

import torch
import torch.distributed as dist
from torchvision.models import detection

import ioukit as ik
from ioukit.compat import torchvision, transformers, ultralytics
from tests.support.detr_models import LABELS, build_detr, run_forward
from tests.support.ranks import fork_two_ranks
from tests.support.yolo_models import build_task_model, compute_loss_terms


def run_detr_step(name, loss):
    model = build_detr(name)
    transformers.set_loss(model, loss)
    if loss.sync:
        model = torch.nn.parallel.DistributedDataParallel(model, find_unused_parameters=True)
    run_forward(model, [LABELS[1]] * 3 if dist.get_rank() else LABELS).loss.backward()


def run_layer_drop_step(loss):
    """Both ranks have boxes, and rank 1 skips a decoder layer and its auxiliary term."""
    model = build_detr("Detr")
    transformers.set_loss(model, loss)
    if dist.get_rank():
        del model.model.decoder.layers[1]
    run_forward(model).loss.backward()


def run_yolo_step(variant, loss):
    model = build_task_model(variant)
    ultralytics.set_loss(model, loss)
    compute_loss_terms(model, box_count=0 if dist.get_rank() else 5).sum().backward()


def run_retinanet_step(loss):
    torch.manual_seed(0)
    backbone = torch.nn.Conv2d(3, 4, 8, stride=8)
    backbone.out_channels = 4
    anchors = detection.anchor_utils.AnchorGenerator([(16,)], [(1,)])
    model = detection.RetinaNet(backbone, 2, 32, 32, anchor_generator=anchors)
    torchvision.set_loss(model, loss)
    rank = dist.get_rank()
    target = {"boxes": torch.tensor([[2.0, 3, 20, 18]])[rank:], "labels": torch.tensor([1])[rank:]}
    model([torch.rand(3, 32, 32)], [target])["bbox_regression"].backward()


def run_cases(directory):
    steps = {name: partial(run_detr_step, name) for name in ("RTDetr", "Detr")}
    steps |= {"Detr with LayerDrop": run_layer_drop_step, "RetinaNet": run_retinanet_step}
    for variant in "axis-aligned end-to-end", "oriented", "segment", "pose":
        steps[variant] = partial(run_yolo_step, variant)
    results = {}
    for name, run_step in steps.items():
        loss, local_loss = (ik.nn.WiseIoULoss(momentum=0.3, sync=x) for x in (True, False))
        with mock.patch.object(dist, "all_reduce", wraps=dist.all_reduce) as all_reduce:
            run_step(loss)
        run_step(local_loss)
        results[name] = {
            "all_reduce_count": all_reduce.call_count,
            "mean": loss.running_mean.item(),
            "single_process_mean": local_loss.running_mean.item(),
        }
    (directory / f"{dist.get_rank()}.json").write_text(json.dumps(results))


if __name__ == "__main__":
    for name in "RTDetr", "Detr":  # cached for both ranks
        build_detr(name)
    with fork_two_ranks(directory := Path(sys.argv[1])):
        run_cases(directory)
