"""Measures and losses on masks."""

import tracemalloc

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from numpy.testing import assert_allclose

import ioukit as ik
from tests.support.masks import compute_reference_matrix, encode_uncompressed, make_masks

A, B = make_masks(9), make_masks(6, seed=1)


@pytest.mark.parametrize("name", ["iou", "ios", "iof", "dice"])
def test_values_equal_pixel_counts(encoding, name):
    measure, expected = getattr(ik, name), compute_reference_matrix(A, B, name)
    a, b = encoding.encode(A), encoding.encode(B)
    matrix = encoding.to_numpy(measure.pairwise(a, b, fmt=encoding.fmt))
    assert_allclose(matrix, expected, 1e-6)
    assert_allclose(
        encoding.to_numpy(measure(a[:6], b, fmt=encoding.fmt)), expected.diagonal(), 1e-6
    )
    assert_allclose(encoding.to_numpy(measure(a, b[4], fmt=encoding.fmt)), expected[:, 4], 1e-6)
    assert_allclose(encoding.to_numpy(measure(a[0], b[2], fmt=encoding.fmt)), expected[0, 2], 1e-6)


def test_no_masks_give_an_empty_matrix(encoding):
    a, none = encoding.encode(A), encoding.encode(A[:0])
    assert ik.iou.pairwise(a, none, fmt=encoding.fmt).shape == (9, 0)
    assert ik.iou.pairwise(none, a, fmt=encoding.fmt).shape == (0, 9)
    assert ik.iou.loss(none, none, fmt=encoding.fmt) == 0


def test_an_empty_list_has_any_image_size():
    assert ik.iou.pairwise([], A, fmt="mask").shape == (0, 9)
    assert ik.iou.pairwise(A, [], fmt="mask").shape == (9, 0)


def test_batch_axes_broadcast(encoding):
    if encoding.fmt == "rle":
        pytest.skip("run lengths have one axis")
    a, b = A.reshape(3, 1, 3, 37, 45), B.reshape(2, 3, 37, 45)
    actual = ik.iou.pairwise(encoding.encode(a), encoding.encode(b), fmt="mask")
    assert_allclose(encoding.to_numpy(actual), compute_reference_matrix(a, b), 1e-6)


@pytest.mark.parametrize("size", [(1, 1), (8, 8), (64, 64), (63, 65), (130, 99), (900, 1100)])
def test_sizes_around_word_and_task_boundaries(size):
    a, b = make_masks(6, *size), make_masks(5, *size, seed=1)
    expected = compute_reference_matrix(a, b)
    assert (ik.iou.pairwise(a, b, fmt="mask") == expected).all()
    records = [ik.convert(x, "mask", "rle") for x in (a, b)]
    assert (ik.iou.pairwise(*records, fmt="rle") == expected).all()


@pytest.mark.parametrize(
    "transform",
    [
        np.asfortranarray,
        lambda x: x.astype(np.uint8) * 128,
        lambda x: x.astype(np.int64) * 256,
        lambda x: np.repeat(x, 2, axis=2)[..., ::2],
        lambda x: np.broadcast_to(x, (2, 2, *x.shape)),
        list,
    ],
)
def test_dtypes_and_layouts_do_not_matter(transform):
    assert (ik.iou.pairwise(transform(A), B, fmt="mask") == compute_reference_matrix(A, B)).all()


@given(arrays(bool, st.tuples(st.just(3), st.integers(1, 9), st.integers(1, 9)), fill=st.nothing()))
def test_fuzzed_masks_give_exact_values(masks):
    records, expected = ik.convert(masks, "mask", "rle"), compute_reference_matrix(masks, masks)
    assert (ik.iou.pairwise(masks, masks, fmt="mask") == expected).all()
    assert (ik.iou.pairwise(records, records, fmt="rle") == expected).all()


def test_run_lengths_equal_pycocotools():
    from pycocotools import mask as coco_mask

    a, b = (coco_mask.encode(np.asfortranarray(x.transpose(1, 2, 0), np.uint8)) for x in (A, B))
    assert (ik.iou.pairwise(a, b, fmt="rle") == coco_mask.iou(a, b, [0] * 6)).all()
    actual = ik.iof.pairwise(encode_uncompressed(A), b, fmt="rle", out=np.empty((9, 6)))
    assert (actual == coco_mask.iou(a, b, [1] * 6)).all()


def test_a_custom_formula_needs_no_mask_code():
    @ik.measure
    def tversky(a, b, *, alpha=0.5):
        common = ik.parts.intersection(a, b)
        return common / (common + alpha * (a.size - common) + (1 - alpha) * (b.size - common))

    assert tversky.using(alpha=0.25)([[1, 1, 1, 0]], [[0, 0, 1, 1]], fmt="mask") == 1 / 2.25


@pytest.mark.parametrize("measure", [ik.giou, ik.diou, ik.nwd, ik.hmiou, ik.inner(ik.iou)])
def test_measures_that_need_coordinates_are_refused(measure):
    with pytest.raises(
        ValueError, match=f"{measure.name} does not support fmt='mask': it requires"
    ):
        measure(A, A, fmt="mask")


def test_invalid_arguments_are_named():
    records = ik.convert(A, "mask", "rle")
    with pytest.raises(ValueError, match=r"same height and width.*\(6, 37, 44\)"):
        ik.iou.pairwise(A, B[..., 1:], fmt="mask")
    with pytest.raises(ValueError, match=r"b\[1\] must have shape \(37, 45\)"):
        ik.iou.pairwise(A, [B[0], B[1].T], fmt="mask")
    with pytest.raises(ValueError, match=r"b\[0\]: .*like a\[0\]; got height 45 and width 37"):
        ik.iou.pairwise(records, ik.convert(B.mT, "mask", "rle"), fmt="rle")
    with pytest.raises(ValueError, match=r"use \.pairwise"):
        ik.iou(A, B, fmt="mask")
    with pytest.raises(TypeError, match="Use 'rle'"):
        ik.iou(records, records, fmt="mask")
    with pytest.raises(TypeError, match="use 'mask'"):
        ik.iou(A, A, fmt="rle")
    with pytest.raises(ValueError, match=r"pred\[0\] is floating-point.*sigmoid"):
        ik.dice.loss(A - 5.0, A, fmt="mask")
    with pytest.raises(ValueError, match="requires coordinates"):
        ik.iou.gradient(A, A, fmt="mask")


@pytest.mark.parametrize("transform", [np.asarray, np.asfortranarray])
def test_bitmaps_take_under_a_quarter_of_their_size(transform):
    masks = transform(np.tile(make_masks(6, 430, 610), (10, 1, 1)))
    ik.iou.pairwise(A, B, fmt="mask")
    tracemalloc.start()
    ik.iou.pairwise(masks, masks, fmt="mask")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < masks.nbytes / 4


def make_probabilities(*shape, seed=0):
    values = np.random.default_rng(seed).uniform(0.1, 0.9, shape)
    return torch.tensor(values, requires_grad=True)


def test_probabilities_have_correct_values_and_gradients():
    a, b = make_probabilities(3, 4, 5), make_probabilities(2, 4, 5, seed=1)
    expected = compute_reference_matrix(a.detach().numpy(), b.detach().numpy(), "dice")
    assert_allclose(ik.dice.pairwise(a, b, fmt="mask").detach(), expected)
    assert_allclose(ik.dice.loss(a[:2], b, fmt="mask").detach(), 1 - expected.diagonal().mean())
    assert ik.nn.IoULoss("dice", fmt="mask")(a[:2], b) == ik.dice.loss(a[:2], b, fmt="mask")
    assert torch.autograd.gradcheck(lambda a, b: ik.dice.pairwise(a, b, fmt="mask"), (a, b))
    assert torch.autograd.gradcheck(lambda a, b: ik.iou.loss(a, b[:1], fmt="mask"), (a, b))


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_half_precision_and_autocast_do_not_overflow(device):
    if device == "cuda" and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")
    pred = torch.full((2, 301, 303), 0.75, dtype=torch.half, device=device, requires_grad=True)
    with torch.autocast(device, torch.half):
        values = ik.iou.pairwise(pred, torch.ones_like(pred, dtype=torch.bool), fmt="mask")
    assert values.dtype == torch.float32
    assert_allclose(values.tolist(), 0.75, 1e-6)


def test_infinities_of_both_signs_give_nan_without_a_warning():
    assert np.isnan(ik.iou([[np.inf, -np.inf]], [[1, 0]], fmt="mask"))


def test_padding_with_weight_zero_may_hold_nan():
    pred, target = make_probabilities(2, 4, 5), make_probabilities(2, 4, 5, seed=1).detach()
    target[1] = torch.nan
    loss = ik.iou.loss(pred, target, fmt="mask", weight=torch.tensor([2, 0]), reduction="sum")
    loss.backward()
    assert_allclose(loss.item(), 2 * (1 - ik.iou(pred, target, fmt="mask")[0].item()))
    assert pred.grad[0].isfinite().all()
    assert not pred.grad[1].any()
    assert ik.iou(pred, target, fmt="mask")[1].isnan()


@pytest.mark.slow
def test_the_loss_compiles_to_one_graph():
    pred, target = make_probabilities(9, 37, 45), torch.tensor(A)

    def compute_loss(pred):
        return ik.dice.loss(pred, target, fmt="mask")

    compiled = torch.compile(compute_loss, fullgraph=True, backend="aot_eager")
    actual, expected = (torch.autograd.grad(f(pred), pred)[0] for f in (compiled, compute_loss))
    assert_allclose(actual, expected)


@pytest.mark.cuda
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
def test_cuda_memory_is_bounded():
    masks = torch.tensor(make_masks(6, 1000, 1000), device="cuda").repeat(100, 1, 1)
    torch.cuda.reset_peak_memory_stats()
    baseline = torch.cuda.memory_allocated()
    assert ik.iou.pairwise(masks, masks, fmt="mask")[0, 6] == 1
    assert torch.cuda.max_memory_allocated() - baseline < masks.numel() / 2
