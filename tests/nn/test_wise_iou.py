"""`ik.nn.WiseIoULoss` and its running mean."""

import copy
import json
import os
import pickle
import subprocess
import sys

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from torch.testing import assert_close

import ioukit as ik
from tests.support import reference_formulas
from tests.support.box_oracle import make_random_boxes
from tests.support.reference_values import NINE_DIGITS, A, B

PRED, TARGET = (torch.tensor(x, dtype=torch.float32) for x in (A, B))
BATCH_MEAN = 1 - (7 / 11 + 0 + 0.15) / 3


def make_eval_criterion(version, mean, **options):
    criterion = ik.nn.WiseIoULoss(version, **options).eval()
    criterion.running_mean.fill_(mean)
    return criterion


@pytest.mark.parametrize(
    ("version", "expected"),
    [
        (1, [0.365811316, 1.40533791, 0.859604418]),
        (2, [0.311964938, 1.98744793, 1.12078704]),
        (3, [0.381385427, 1.78009468, 1.12203392]),
    ],
)
def test_published_values(torch_backend, version, expected):
    actual = torch_backend.run(make_eval_criterion(version, 0.5, reduction="none"), A, B)
    assert_allclose(actual, expected, **NINE_DIGITS)


def test_the_gain_is_detached_in_the_gradient(torch_backend):
    def loss(p, detached):
        beta = (1 - detached.iou) / 0.5
        return beta / (2.7 * 1.7 ** (beta - 2.7)) * (1 - reference_formulas.wiou(p, detached))

    a, b = make_random_boxes(6, 0), make_random_boxes(6, 1)
    criterion = make_eval_criterion(3, 0.5, reduction="none", alpha=1.7, delta=2.7)
    assert_allclose(
        torch_backend.compute_gradients(criterion, a, b),
        reference_formulas.compute_finite_differences(loss, a, b),
        atol=1e-8,
    )


def test_the_mean_is_updated_before_the_loss(torch_backend):
    criterion = ik.nn.WiseIoULoss(momentum=0.25).to(torch_backend.device)
    mean = 1
    for _ in range(2):
        actual = torch_backend.run(criterion, A, B, "float32")
        mean += 0.25 * (BATCH_MEAN - mean)
        assert_allclose(criterion.running_mean.item(), mean, rtol=1e-6)
        assert_allclose(actual, make_eval_criterion(3, mean)(PRED, TARGET), rtol=1e-6)


def test_ignored_pairs_do_not_change_the_mean(torch_backend):
    criterion = ik.nn.WiseIoULoss(momentum=1).to(torch_backend.device)
    none, nan = np.zeros((0, 4)), np.full((3, 4), np.nan)
    assert torch_backend.compute_gradients(criterion, none, none, "float32")[0].shape == (0, 4)
    assert np.isnan(torch_backend.run(criterion, nan, B, "float32"))
    assert torch_backend.run(criterion, A, B, "float32", weight=[0, 0, 0]) == 0
    torch_backend.run(criterion.eval(), A, B, "float32")
    assert criterion.running_mean == 1

    a, b, weight = np.r_[A, nan[:2], A[:1]], np.r_[B, B], [1, 2, 0.5, 1, 0, 0]
    gradient, _ = torch_backend.compute_gradients(criterion.train(), a, b, "float32", weight=weight)
    assert_allclose(criterion.running_mean.item(), BATCH_MEAN, rtol=1e-6)
    assert not gradient[4:].any()


@pytest.mark.parametrize("version", [2, 3])
@pytest.mark.parametrize("mean", [0, 1e-37, 0.5])
def test_equal_and_disjoint_boxes_have_finite_gradients(torch_backend, version, mean):
    criterion = make_eval_criterion(version, mean, reduction="none")
    gradients = np.array(
        torch_backend.compute_gradients(criterion, A[[0, 1]], [A[0], B[1]], "float32")
    )
    assert np.isfinite(gradients).all()
    assert not gradients[:, 0].any()


def test_two_calls_before_one_backward():
    pred, criterion = PRED.clone().requires_grad_(), ik.nn.WiseIoULoss(reduction="none")
    first = criterion.eval()(pred, TARGET)
    (expected,) = torch.autograd.grad(first.sum(), pred, retain_graph=True)
    later = criterion.train()(pred, TARGET) + criterion(pred, TARGET)
    assert_close(torch.autograd.grad(first.sum(), pred)[0], expected)
    later.sum().backward()
    assert not criterion.running_mean.requires_grad


def test_checkpoints_and_copies_keep_the_mean():
    criterion, fresh = ik.nn.WiseIoULoss(), ik.nn.WiseIoULoss()
    criterion(PRED, TARGET)
    fresh.load_state_dict(criterion.state_dict())
    for clone in fresh, copy.deepcopy(criterion), pickle.loads(pickle.dumps(criterion)):
        assert clone.running_mean == criterion.running_mean != 1


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_keeps_the_mean_exact(dtype):
    criterion = make_eval_criterion(3, 0.1234567, momentum=1e-4).train()
    before = criterion.running_mean.item()
    torch.nn.Sequential(criterion).to(dtype).half()
    assert criterion.running_mean.dtype == torch.float32
    assert criterion.running_mean.item() == before
    assert criterion(PRED.to(dtype), TARGET.to(dtype)).dtype == torch.float32
    assert_allclose(criterion.running_mean.item() - before, 1e-4 * (BATCH_MEAN - before), rtol=1e-3)


def test_loss_accepts_shapes_other_than_boxes():
    polygons = [ik.convert(x, "xyxy", "polygon") for x in (PRED, TARGET)]
    criterion = ik.nn.WiseIoULoss(fmt="polygon", momentum=1)
    assert criterion(*polygons) > 0
    assert_allclose(criterion.running_mean, BATCH_MEAN, rtol=1e-6)


def test_compile_without_a_graph_break():
    eager, criterion = ik.nn.WiseIoULoss(momentum=0.5), ik.nn.WiseIoULoss(momentum=0.5)
    compiled = torch.compile(criterion, backend="eager", fullgraph=True)
    for _ in range(2):
        assert_close(compiled(PRED, TARGET), eager(PRED, TARGET))
    assert_close(criterion.running_mean, eager.running_mean)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"version": "v3"}, "version must be 1, 2 or 3; got 'v3'"),
        ({"momentum": 1.5}, "momentum must be at most 1; got 1.5"),
        ({"alpha": 0}, "alpha > 1; got alpha=0.0"),
        ({"reduction": "avg"}, "reduction must be one of"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(ValueError, match=message):
        ik.nn.WiseIoULoss(**options)


RANK_SCRIPT = """
import datetime, json, sys, torch, ioukit as ik
store, rank, batches = sys.argv[1], int(sys.argv[2]), json.loads(sys.argv[3])
timeout = datetime.timedelta(seconds=60)
torch.distributed.init_process_group("gloo", store, timeout, world_size=2, rank=rank)
criterion, means = ik.nn.WiseIoULoss(momentum=0.5), []
for batch in batches:
    criterion(*torch.tensor(batch).reshape(2, -1, 4))
    means.append(criterion.running_mean.item())
if rank == 0:  # neither may wait for the other rank
    criterion.eval()(torch.ones(1, 4), torch.ones(1, 4))
    ik.nn.WiseIoULoss(sync=False)(torch.ones(1, 4), torch.ones(1, 4))
print(json.dumps(means))
torch.distributed.destroy_process_group()
"""


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="names Linux's loopback interface")
def test_two_ranks_share_one_mean(tmp_path):
    shards = [[slice(0, 1), slice(0, 3), slice(0)], [slice(1, 3), slice(0), slice(0)]]
    ranks = []
    for rank, steps in enumerate(shards):
        batches = json.dumps([[A[step].tolist(), B[step].tolist()] for step in steps])
        command = [
            sys.executable,
            "-c",
            RANK_SCRIPT,
            (tmp_path / "store").as_uri(),
            str(rank),
            batches,
        ]
        environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
        ranks.append(subprocess.Popen(command, stdout=subprocess.PIPE, env=environment))
    outputs = [process.communicate()[0] for process in ranks]
    assert [process.returncode for process in ranks] == [0, 0]
    first, second = (json.loads(output.splitlines()[-1]) for output in outputs)
    assert first == second
    assert_allclose(first, BATCH_MEAN + (1 - BATCH_MEAN) * np.array([0.5, 0.25, 0.25]), rtol=1e-6)
