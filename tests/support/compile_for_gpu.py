"""Send real calls through Triton's binder and compiler for sm_90, with no device and no launch.

test_triton.py runs this in a process of its own, as the interpreter replaces the compiler.
"""

import json
import sys
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

import ioukit as ik
from ioukit._backends.torch import device_plans
from ioukit._backends.torch.triton import nms
from ioukit._geometry.formats import FORMATS
from ioukit._measure import get_formula, get_registered_measures
from ioukit._measure.programs import get_pair_program
from ioukit._utils.switch import force_path

COMPILED_KERNELS = {}


def compile_without_launching(
    kernel, *arguments, grid, warmup, run=triton.JITFunction.run, **options
):
    compiled = run(kernel, *arguments, grid=grid, warmup=True, **options)
    COMPILED_KERNELS[compiled.hash] = compiled


def compile_all_loops(measure, fmt, rows, columns, dtype=torch.float32):
    a, b = (
        torch.ones(n, FORMATS[fmt].field_count, dtype=dtype, requires_grad=True)
        for n in (rows, columns)
    )
    measure(a, a, fmt=fmt).sum().backward()
    measure.pairwise(a, b, fmt=fmt).sum().backward()
    measure.loss(a, a.detach(), fmt=fmt).backward()


def compile_shapes():
    for fmt in "xyxy", "cxcywh_rad_cw", "interval", "xyzxyz", "cxcyczwhd_yaw":
        compile_all_loops(ik.giou, fmt, 3, 5)


def compile_sizes():
    compile_all_loops(ik.iou, "xyxy", 3, 5)
    kernel_count = len(COMPILED_KERNELS)
    for rows, columns in (1, 1), (1, 7), (16, 1), (64, 128), (1001, 33):
        compile_all_loops(ik.iou, "xyxy", rows, columns)
    assert len(COMPILED_KERNELS) == kernel_count


def compile_options():
    a = torch.ones(2, 3, 4, dtype=torch.float64, requires_grad=True)
    weight = torch.ones(2, 3)
    ik.ciou.loss(a, a, fmt="cxcywh", mode="log", weight=weight, normalizer=weight.sum()).backward()
    ik.iou.pairwise(a, a).sum().backward()
    ik.diou.gradient(a, a, fmt="xywh")
    ik.convert(a, "ltrb", "cxcywh_deg_cw", points=a[..., :2]).sum().backward()


def compile_searches():
    for fmt in "xyxy", "cxcywh_rad_cw", "interval":
        for dtype in torch.float32, torch.float64:
            a = torch.ones(3, FORMATS[fmt].field_count, dtype=dtype)
            ik.diou.using(beta=0.6).best(a, a, fmt=fmt)


def compile_assignment():
    for count, dtype in (3, torch.float32), (900, torch.float64):
        boxes, labels = (
            torch.ones(1, count, 4, dtype=dtype),
            torch.zeros(1, count, dtype=torch.int64),
        )
        ik.iou.topk(boxes, boxes, count // 30 + 1)
        ik.match_hungarian(boxes, boxes, logits=boxes, labels=labels)
    # Only the launches are skipped, so later indexing needs defined outputs.
    torch.empty_like = torch.zeros_like
    boxes = torch.ones(1, 200, 4)
    ik.assign_task_aligned(boxes, boxes, boxes[0, :, :2], boxes[:, :3], labels[:, :3])


def compile_padded_nms():
    scores = torch.ones(2, 3, 5)
    for fmt in "xyxy", "cxcywh", "interval", "cxcywh_rad_cw":
        ik.padded_nms(scores[..., : FORMATS[fmt].field_count], scores, fmt=fmt)
    ik.padded_nms(scores[..., :4].double(), scores, measure=ik.diou.using(beta=0.6))
    ik.padded_nms(scores[..., :4], scores.double(), multi_label=True)


def compile_suppression():
    boxes, scores = torch.ones(nms.ROUND_SIZE + 1, 4), torch.ones(nms.ROUND_SIZE + 1)
    program = get_pair_program(get_formula(ik.iou).key, "xyxy")
    ik.nms(boxes, scores, groups=scores.long())
    device_plans.make_plan("nms", program, (boxes, scores), ())((0.5, 0.0, 9), boxes, scores)
    ik.soft_nms(boxes[:9], scores[:9].double())


def compile_quadrilaterals():
    a = torch.ones(3, 4, 2, requires_grad=True)
    ik.iou.loss(a, a.detach(), fmt="polygon").backward()
    ik.nms(a, a[:, 0, 0], fmt="polygon")


def compile_poses():
    measure = ik.oks.using(sigmas=[0.1] * 5)
    poses = ik.make_poses(torch.ones(3, 5, 3, requires_grad=True))
    measure.loss(poses, poses.detach(), fmt="pose").backward()
    poses = poses.detach()
    measure.pairwise(poses, poses, fmt="pose")
    ik.nms(poses, poses[:, 0], measure=measure, fmt="pose")


def compile_oriented_boxes():
    a = torch.ones(3, 10, requires_grad=True)
    ik.diou.loss(a, a.detach(), fmt="cxcyczwhd_wxyz").backward()
    ik.iou.pairwise(a.detach(), a.detach(), fmt="cxcyczwhd_wxyz")


def compile_measures():
    for name, measure in get_registered_measures().items():
        fmt = "cxcywh_rad_cw" if name in ("probiou", "gwd", "kld") else "xyxy"
        fmt = "pose" if name == "oks" else fmt
        measure = measure.using(image_size=(9, 9)) if name == "mpdiou" else measure
        a = torch.ones(3, FORMATS[fmt].field_count, requires_grad=True)
        measure.loss(a, a.detach(), fmt=fmt).backward()


if __name__ == "__main__":
    triton.runtime.driver.set_active(
        SimpleNamespace(
            get_current_device=lambda: 0,
            get_current_stream=lambda device: 0,
            get_current_target=lambda: GPUTarget("cuda", 90, 32),
        )
    )
    triton.JITFunction.run = compile_without_launching
    with force_path(cpu_tensors="triton"):
        globals()[f"compile_{sys.argv[1]}"]()
    print(
        json.dumps(
            [{"bytes": len(x.asm["cubin"]), "ptx": x.asm["ptx"]} for x in COMPILED_KERNELS.values()]
        )
    )
