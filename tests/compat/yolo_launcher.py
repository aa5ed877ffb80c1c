"""A user's training script, for test_distributed.py: its measures are defined in `__main__`.

It writes the script that Ultralytics generates for its multi-GPU workers to `worker.py`.
"""

import json
import os
import shutil
import sys
from datetime import timedelta
from importlib import import_module
from pathlib import Path

import torch
from ultralytics.models.yolo.detect import DetectionTrainer
from ultralytics.utils.dist import generate_ddp_file

import ioukit as ik
from ioukit.compat.ultralytics import set_assigner, set_loss, set_metric, set_nms
from tests.support.yolo_models import build_yolo, make_run_options

DIRECTORY = Path(sys.argv[1])


@ik.measure
def scaled_iou(a, b, *, scale=1.0):
    return scale * ik.iou(a, b)


@ik.measure
def shifted_iou(a, b, *, offset=0.0):
    return scaled_iou(a, b) + offset


class CPUTrainer(DetectionTrainer):
    """Ultralytics trains in several processes on accelerators only."""

    def __init__(self, *args, **kwargs):
        import_module("tests.support.yolo_models")  # disables the font download in workers too
        super().__init__(*args, **kwargs)
        self.world_size = 2

    def train(self):
        if "RANK" not in os.environ:
            shutil.copy(generate_ddp_file(self), DIRECTORY / "worker.py")
            sys.exit()
        module_class = torch.nn.parallel.DistributedDataParallel
        initialize, barrier = module_class.__init__, torch.distributed.barrier
        module_class.__init__ = lambda *args, device_ids, **kwargs: initialize(*args, **kwargs)
        torch.distributed.barrier = lambda **kwargs: barrier()
        super().train()

    def final_eval(self):
        """Skipped: in a worker, it requires an accelerator. Each epoch has validated already."""

    def _setup_ddp(self):
        store, timeout = (DIRECTORY / "store").as_uri(), timedelta(seconds=200)
        torch.distributed.init_process_group("gloo", store, timeout, 2, int(os.environ["RANK"]))


def write_box_loss(trainer):
    result = {"box_loss": float(trainer.loss_items["box_loss"])}
    (DIRECTORY / f"{os.environ['RANK']}.json").write_text(json.dumps(result))


if __name__ == "__main__":
    model = build_yolo("axis-aligned", DIRECTORY)
    set_loss(model, shifted_iou.using(offset=2))
    for setter in set_assigner, set_nms, set_metric:
        setter(model, ik.inner(scaled_iou))
    model.add_callback("on_train_batch_end", write_box_loss)
    options = make_run_options(DIRECTORY, "detect", ["0 .5 .5 .6 .4", ""])
    model.train(trainer=CPUTrainer, epochs=1, amp=False, mosaic=0, **options)
