"""`@ik.measure`, parameters and modifiers."""

import copy
import math
import pickle
import re

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from torch.autograd import forward_ad
from torch.testing import assert_close

import ioukit as ik
from ioukit import _measure, parts
from ioukit._measure import (
    get_formula,
    get_length_parameters,
    get_measure,
    get_registered_measures,
    is_built_in,
    uses_feature_map_units,
)
from ioukit._measure.programs import get_pair_program
from ioukit._utils.names import get_display_name
from ioukit.experiments.regression import simulate
from tests.support import reference_formulas
from tests.support.box_oracle import make_random_boxes
from tests.support.dependencies import import_onnxruntime

A, B = [0, 0, 2, 2], [0, 0, 6, 2]
PRED, TARGET = (torch.tensor(make_random_boxes(9, seed), dtype=torch.float32) for seed in range(2))


@pytest.fixture(autouse=True)
def _isolate_registry(monkeypatch):
    monkeypatch.setattr(_measure.registry, "_REGISTERED", get_registered_measures())


@ik.measure(low=0, disjoint_max=0, limits="0 <= fraction <= 1")
def tversky(a, b, *, fraction=0.5):
    return parts.intersection(a, b) / (fraction * a.size + (1 - fraction) * b.size)


del _measure.registry._REGISTERED["tversky"]  # other modules list the measures as they are imported


def undecorated(a, b, weight=2):
    return weight * ik.iou(a, b)


def test_a_decorated_formula_is_a_measure(backend):
    assert backend.run(tversky.pairwise, [A], [B, A]).tolist() == [[0.5, 1]]
    assert backend.run(tversky.using(fraction=1).loss, A, B) == 0
    assert backend.run(tversky, [0, 2], [0, 6], fmt="interval") == 0.5


@pytest.mark.slow
def test_a_custom_measure_runs_by_name_in_the_simulation():
    @ik.measure
    def distance_iou(a, b):
        return (
            ik.iou(a, b)
            - parts.centre_distance_squared(a, b) / parts.enclosure(a, b).diameter_squared
        )

    assert get_measure("distance_iou") is distance_iou
    assert_allclose(simulate("distance_iou", points=2), simulate("diou", points=2), rtol=1e-6)


def test_a_built_in_name_is_not_replaced():
    @ik.measure
    def giou(a, b):
        return 0.25

    assert giou(A, B) == 0.25
    assert get_measure("giou") is ik.giou
    with pytest.raises(ValueError, match="alpha raises each penalty"):
        ik.alpha(giou)


def test_geometric_parts():
    @ik.measure
    def digits(a, b):
        (left, right), _ = parts.edge_offsets(a, b)
        terms = a.width, b.height, a.centre[1], -left, -right, parts.enclosure_sides(a, b)[1]
        return sum(x * 10**i for i, x in enumerate(terms))

    assert digits([0, 1, 2, 7], [1, 0, 6, 3]) == 741432


def interp_iou(a, b):
    pairs = zip(a.centre, b.centre, strict=True), zip(a.sides, b.sides, strict=True)
    box = parts.make_box(*[[0.25 * x + 0.75 * y for x, y in pair] for pair in pairs])
    return ik.iou(a, b) + ik.iou(box, b) - 1


def test_make_box_equals_interpolated_corners():
    pred, measure = PRED.double().requires_grad_(), ik.measure(interp_iou)
    actual = measure(pred, TARGET)
    expected = ik.iou(pred, TARGET) + ik.iou(0.25 * pred + 0.75 * TARGET.double(), TARGET) - 1
    assert_close(actual, expected)
    assert_close(*[torch.autograd.grad(x.sum(), pred) for x in (actual, expected)])


def test_make_box_does_not_pair_with_another_kind_of_shape():
    with pytest.raises(ValueError, match="interp_iou does not support fmt='cxcywh_deg_cw'"):
        ik.measure(interp_iou)([0, 0, 2, 2, 9], [0, 0, 2, 2, 0], fmt="cxcywh_deg_cw")
    with pytest.raises(ValueError, match="as many axes as make_box"):
        ik.measure(lambda a, b: parts.union(a, parts.make_box([0], [1])))(A, B)
    with pytest.raises(ValueError, match="one item for each axis; got 2 and 1"):
        ik.measure(lambda a, b: parts.make_box(a.centre, [1]).size)(A, B)


def test_a_formula_may_modify_a_list_from_a_part():
    @ik.measure
    def doubled(a, b):
        offsets = parts.centre_offset(a, b)
        offsets[0] *= 2
        return offsets[0]

    assert doubled(A, B) == -4


@pytest.mark.parametrize(
    ("fmt", "a", "b"),
    [
        ("xyxy", A, B),
        ("xyxy", torch.tensor([A]), torch.tensor([B])),
        ("mask", np.arange(12).reshape(3, 4) < 4, np.ones((3, 4), bool)),
    ],
)
def test_debug_pair_prints_numbers_once(fmt, a, b, capsys):
    @ik.measure
    def verbose(a, b, *, k=1.0):
        print([a.size, k], a.size < b.size, f"{ik.iou(a, b):.2f}")
        return k * ik.dice(a, b)

    assert verbose.using(k=3).debug_pair(a, b, fmt) == 1.5
    assert capsys.readouterr().out == "[4.0, 3.0] 1.0 0.33\n"
    verbose(a, b, fmt=fmt)
    assert "<traced value: see debug_pair>" in capsys.readouterr().out


def test_arithmetic_on_conditions_and_numpy_scalars(backend):
    @ik.measure
    def mixed(a, b):
        return np.float32(2) * (a.size < b.size) + (np.float64(5) > a.size) + 2 ** ik.ios(a, b)

    assert_allclose(backend.run(mixed, A, B), 5)


def test_a_formula_passes_its_parameter_to_another():
    @ik.measure
    def nested(a, b, *, beta=0.5, k=0.7):
        return ik.inner(ik.diou.using(beta=beta), ratio=k)(a, b)

    assert nested(A, B) == ik.inner(ik.diou.using(beta=0.5), ratio=0.7)(A, B)


@pytest.mark.parametrize(
    ("formula", "message"),
    [
        (lambda a, b: 1 if a.size > b.size else 0, "write where(condition, x, y)"),
        (lambda a, b: max(a.size, b.size), "minimum and maximum instead of min and max"),
        (lambda a, b: math.exp(a.size), "from ioukit.parts: acos"),
        (lambda a, b: np.arctan(a.size), "write ioukit.parts.atan("),
        (lambda a, b: np.clip(a.size, 0, 1), "write ioukit.parts.clamp("),
        (lambda a, b: torch.exp(a.size), "write ioukit.parts.exp("),
        (lambda a, b: torch.erf(a.size), "torch.erf cannot take a traced value: write it with"),
        (lambda a, b: a.size.detach(), "write ioukit.parts.stop_gradient("),
        (lambda a, b: a.size % 2, "has no // or %"),
        (lambda a, b: a[..., 2] - a[..., 0], "write a.width"),
        (lambda a, b: a.area, "a shape has no .area: write a.width"),
        (lambda a, b: parts.where(a.size, 0, 1), "write x > 0, not x"),
        (lambda a, b: a.size * torch.ones(()), "computes with numbers; got Tensor"),
        (lambda a, b: None, "must return one number; got NoneType"),
    ],
)
def test_unsupported_operation_names_its_replacement(formula, message):
    with pytest.raises((TypeError, AttributeError), match=re.escape(message)):
        ik.measure(formula)(A, B)


ERRORS = [
    (lambda: ik.mpdiou(A, B), ValueError, "mpdiou.using(image_size=(w, h))"),
    (lambda: ik.nn.IoULoss("mpdiou"), ValueError, "mpdiou.using(image_size=(w, h))"),
    (lambda: ik.inner(ik.mpdiou).loss(A, B), ValueError, "mpdiou.using(image_size=(w, h))"),
    (lambda: ik.measure(lambda a, b, *, k: k)(A, B), ValueError, ".using(k=...)"),
    (lambda: ik.mpdiou.using(image_size=640), TypeError, "must be 2 numbers, (w, h); got 640"),
    (lambda: ik.mpdiou.using(image_size=(3, 9, 9)), ValueError, "must be 2 numbers"),
    (lambda: ik.mpdiou.using(image_size=(0, 9)), ValueError, "image_size > 0; got"),
    (lambda: ik.nwd.using(constant=math.inf), ValueError, "needs finite values"),
    (lambda: ik.diou.using(beta=0), ValueError, "beta > 0; got beta=0.0"),
    (lambda: ik.focaler(ik.iou, lower=0.96), ValueError, "got lower=0.96, upper=0.95"),
    (lambda: ik.inner(ik.ciou).using(gait=1), TypeError, "Did you mean 'gate'?"),
    (lambda: ik.alpha(ik.siou), ValueError, "ik.diou or ik.ciou; got siou"),
    (lambda: ik.alpha(ik.inner(ik.iou)), ValueError, "got inner(iou, ratio=1.0)"),
    (lambda: ik.inner(0.7), TypeError, "measure must be one of"),
    (lambda: ik.piou2.loss(A, B, mode="log"), ValueError, "declares none"),
    (lambda: get_formula(ik.inner(ik.piou2)).check_ranks("NMS"), ValueError, "only a loss"),
    (lambda: get_formula(ik.focal_eiou).check_ranks("NMS"), ValueError, "only a loss"),
    (lambda: ik.measure(lambda a: a), TypeError, "must take two shapes first"),
    (lambda: ik.measure(undecorated, lo=0), TypeError, "Did you mean 'low'?"),
    (lambda: ik.measure(undecorated, lengths=["w"]), ValueError, "lengths must name parameters"),
    (lambda: ik.measure(undecorated, low=1), ValueError, "low must be finite and below 1"),
    (lambda: ik.measure(undecorated, limits="w > 0"), ValueError, "limits must compare"),
    (lambda: ik.measure(lambda a, b, kind="x": 0), TypeError, "kind must be a number"),
    (lambda: ik.iou.debug_pair([A, A], B), ValueError, "one pair of shapes; got pairs of shape"),
    (lambda: ik.gwd.using(use_sqrt=0.5), ValueError, "use_sqrt must be True or False; got 0.5"),
    (lambda: ik.measure(undecorated, loss_only="no"), TypeError, "loss_only must be True or"),
    (lambda: ik.nn.WiseIoULoss(sync="false"), TypeError, "sync must be True or False"),
    (lambda: ik.nn.WiseIoULoss(2, alpha=1.7), ValueError, "apply only to version 3"),
    (lambda: setattr(ik.nn.WiseIoULoss(), "momentum", 2), ValueError, "must be at most 1"),
]


@pytest.mark.parametrize(
    ("call", "error_type", "message"), ERRORS, ids=[case[2] for case in ERRORS]
)
def test_invalid_definition_or_parameter_is_refused(call, error_type, message):
    with pytest.raises(error_type, match=re.escape(message)):
        call()


@pytest.mark.parametrize(
    "size", [[4, 3], np.array([4, 3]), torch.Size([4, 3]), torch.tensor([4, 3])]
)
def test_tuple_parameter_accepts_any_container(size):
    assert ik.mpdiou.using(image_size=size).parameters == {"image_size": (4.0, 3.0)}


@pytest.mark.parametrize(
    "set_parameter",
    [
        lambda x: ik.nwd.using(constant=x),
        lambda x: ik.mpdiou.using(image_size=(x, 3)),
        lambda x: ik.mpdiou.using(image_size=x.expand(2)),
        lambda x: ik.alpha(ik.iou, power=x),
        lambda x: ik.inner(ik.iou).using(ratio=x),
        lambda x: ik.focaler(ik.iou, upper=x),
        lambda x: ik.measure(lambda a, b, k=x: k),
        lambda x: ik.nn.WiseIoULoss(delta=x),
        lambda x: ik.nn.WiseIoULoss(momentum=x),
        lambda x: setattr(ik.nn.WiseIoULoss(), "delta", x),
    ],
)
@pytest.mark.filterwarnings("ignore:`torch.jit.script`")
def test_a_parameter_that_requires_a_gradient_is_refused(set_parameter):
    value = torch.tensor(0.5)
    set_parameter(value)
    with pytest.raises(ValueError, match="requires a gradient"):
        set_parameter(torch.nn.Parameter(value))
    with forward_ad.dual_level(), pytest.raises(ValueError, match="requires a gradient"):
        set_parameter(forward_ad.make_dual(value, value))


def test_an_empty_tuple_parameter_takes_no_value():
    assert ik.measure(lambda a, b, extra=(), k=3: k * ik.ios(a, b))(A, B) == 3


@pytest.mark.parametrize(
    ("formula", "scores"),
    [
        (lambda a, b: 1 - ik.iou(a, b), "equal shapes 0 and disjoint shapes 1"),
        (lambda a, b: ik.iou(a, b) * (1 - ik.iou(a, b)), "equal shapes 0 and shifted shapes 0.238"),
    ],
)
def test_a_loss_written_as_a_measure_is_refused_as_a_loss(formula, scores):
    measure, masks = ik.measure(formula), np.ones((1, 2, 2), bool)
    for call in (
        lambda: measure.loss(PRED, TARGET),
        lambda: measure.loss(masks, masks, fmt="mask"),
        lambda: measure.gradient([0, 0, 2, 2, 0], [0, 0, 2, 2, 9], fmt="cxcywh_deg_cw"),
        lambda: ik.nn.IoULoss(measure),
    ):
        with pytest.raises(ValueError, match=f"{scores}.*1 minus the measure.*repulsion"):
            call()
    assert measure(A, A) == measure.pairwise([A], [A]) == 0


def test_the_direction_of_a_loss_depends_on_its_parameters():
    measure = ik.measure(undecorated)
    assert measure.loss(A, A) == -1
    with pytest.raises(ValueError, match="away from their targets"):
        measure.using(weight=-1).loss(A, A)


type Pair = tuple[float, float]


@pytest.mark.parametrize(
    "annotation", [tuple[float, float], Pair, "Pair", parts.Size, "parts.Size"]
)
def test_annotation_declares_a_tuple_parameter(annotation):
    def scaled(a, b, *, by: annotation):
        return ik.iou(a, b) * by[0] / by[1]

    assert ik.measure(scaled).using(by=(3, 2))(A, B) == pytest.approx(0.5)


def test_annotations_may_name_what_only_a_type_checker_imports():
    def scaled(a: Unimported, b: Unimported, *, by: Pair) -> Unimported:  # noqa: F821
        return ik.iou(a, b) * by[0] / by[1]

    assert ik.measure(scaled).using(by=(3, 2))(A, B) == pytest.approx(0.5)


def test_a_new_value_needs_no_new_kernel():
    first, second = (ik.inner(ik.diou.using(beta=x), ratio=x) for x in (0.6, 0.9))
    assert get_formula(first) is get_formula(second)


def test_default_beta_is_inlined():
    def has_power(measure):
        return any(
            op == "exp" for op, _, _ in get_pair_program(get_formula(measure).key, "xyxy").steps
        )

    assert has_power(ik.diou.using(beta=0.6))
    assert not any(map(has_power, [ik.diou, ik.ciou, ik.diou.using(beta=1), ik.alpha(ik.diou)]))


def test_modifiers_wrap_any_measure():
    a, b = make_random_boxes(9, 0), make_random_boxes(9, 1)
    change = ik.inner(ik.iou, ratio=0.7).pairwise(a, b) - ik.iou.pairwise(a, b)
    nested = ik.inner(ik.inner(tversky, ratio=1), ratio=2).using(ratio=0.7, fraction=0.2)
    assert repr(nested) == "inner(inner(tversky.using(fraction=0.2), ratio=1.0), ratio=0.7)"
    assert_allclose(
        nested.pairwise(a, b), tversky.using(fraction=0.2).pairwise(a, b) + change, atol=1e-14
    )


@pytest.mark.parametrize(
    ("fmt", "a", "b", "expected"),
    [
        ("cxcywh_deg_cw", [0, 0, 2, 2, 90], [2, 0, 2, 2, 0], 1 / 5),
        ("cxcyczwhd_yaw", [0, 0, 0, 2, 2, 2, 0], [0, 0, 2, 2, 2, 2, 0], 1 / 5),
        ("interval", [0, 2], [2, 6], 1.5 / 7.5),
    ],
)
def test_inner_scales_rotated_boxes_and_intervals(fmt, a, b, expected):
    assert_allclose(ik.inner(ik.iou, ratio=1.5)(a, b, fmt=fmt), expected)


def test_only_true_bounds_are_declared_for_disjoint_shapes():
    for measure in ik.inner(ik.iou, ratio=1.5), ik.focaler(ik.nwd), ik.gwd, ik.kld, ik.probiou:
        assert measure([0, 0, 2, 2], [2.5, 0, 4.5, 2]) > 0
        assert get_formula(measure).disjoint_max is None


def test_units_are_declared_and_kept_by_modifiers():
    @ik.measure(lengths=["ratio"], feature_map_units=True)
    def custom(a, b, *, ratio=3.0):
        return ratio

    assert get_length_parameters(ik.giou) == {}
    assert get_length_parameters(ik.mpdiou) == {"image_size": None}
    assert get_length_parameters(ik.inner(ik.nwd).using(constant=2)) == {"constant": 2}
    assert get_length_parameters(ik.inner(custom, ratio=0.5)) == {"ratio": 3}
    measures = ik.focaler(ik.probiou), ik.inner(custom), ik.nwd
    assert list(map(uses_feature_map_units, measures)) == [True, True, False]
    assert list(map(is_built_in, measures)) == [True, False, True]


def test_display_names():
    measures = ik.mpdiou, ik.focal_eiou, ik.piou2, ik.probiou, ik.inner(ik.shape_iou), ik.nwd
    names = "MPDIoU, Focal-EIoU, PIoU v2, ProbIoU, Inner-Shape-IoU, NWD"
    assert ", ".join(get_display_name(measure.name) for measure in measures) == names


def test_pickles_and_copies():
    sized = ik.mpdiou.using(image_size=(4, 3))
    custom = tversky.using(fraction=0.1), ik.measure(undecorated).using(weight=3)
    for measure in (
        ik.focaler(ik.inner(sized, ratio=0.7)),
        ik.alpha(ik.ciou.using(gate=0.5)),
        *custom,
    ):
        assert b"ioukit._" not in pickle.dumps(measure)
        for clone in pickle.loads(pickle.dumps(measure)), copy.deepcopy(measure):
            assert (repr(clone), clone(A, B)) == (repr(measure), measure(A, B))
    assert pickle.loads(pickle.dumps(tversky)) is tversky
    module = ik.nn.IoULoss(ik.measure(lambda a, b: 0.25))
    assert copy.deepcopy(module).measure(A, B) == 0.25


@pytest.mark.slow
def test_modifiers_and_parameters_inside_a_compiled_function():
    def loss(pred):
        sized = ik.mpdiou.using(image_size=(20, 15))
        measures = ik.focaler(ik.inner(sized, ratio=0.7)), ik.alpha(ik.giou, power=2), tversky
        return torch.stack([measure.loss(pred, TARGET) for measure in measures])

    assert_close(torch.compile(loss, backend="eager", fullgraph=True)(PRED), loss(PRED))


class EveryOperation(torch.nn.Module):
    """Measures that together use every operation of the built-in measures."""

    measures = ik.alpha(ik.ciou, power=0.7), ik.probiou, ik.gwd

    def forward(self, a, b):
        return torch.stack([measure(a, b) for measure in self.measures])


def get_operations(measures):
    steps = [step for m in measures for step in get_pair_program(get_formula(m).key, "xyxy").steps]
    return {op for op, _, _ in steps}


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
def test_every_operation_compiles_and_exports_to_onnx():
    runtime = import_onnxruntime()
    module = EveryOperation().eval()
    assert get_operations(reference_formulas.MEASURES) <= get_operations(module.measures)
    expected = module(PRED, TARGET)
    assert_close(torch.compile(module, backend="eager", fullgraph=True)(PRED, TARGET), expected)
    model = torch.onnx.export(module, (PRED, TARGET), dynamo=True, optimize=False, verbose=False)
    session = runtime.InferenceSession(model.model_proto.SerializeToString())
    (actual,) = session.run(None, {"a": PRED.numpy(), "b": TARGET.numpy()})
    assert_allclose(actual, expected, atol=1e-6)
