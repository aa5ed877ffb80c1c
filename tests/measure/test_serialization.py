"""Descriptions and pickles of measures, in this process and in another."""

import copy
import json
import pickle
import pickletools
import subprocess
import sys

import pytest
import torch

import ioukit as ik
from ioukit import _measure
from ioukit._measure import (
    deserialize_measure,
    get_parameter_values,
    get_registered_measures,
    serialize_measure,
)

A, B = [0, 0, 2, 2], [1, 0, 6, 3]
MEASURES = [
    ik.giou,
    ik.ciou,
    ik.diou.using(beta=0.6),
    ik.inner("iou"),
    ik.alpha(ik.ciou.using(gate=0.5), power=2),
    ik.inner(ik.focaler(ik.inner(ik.mpdiou.using(image_size=(4, 3)), ratio=0.7)), ratio=1.2),
]


@pytest.fixture(autouse=True)
def _isolate_registry(monkeypatch):
    monkeypatch.setattr(_measure.registry, "_REGISTERED", get_registered_measures())


def define_constant(value, name="constant"):
    def formula(a, b, *, scale=1.0):
        return value * scale

    formula.__name__ = name
    return ik.measure(formula)


@pytest.mark.parametrize("measure", MEASURES, ids=repr)
def test_description_round_trip(measure):
    text = serialize_measure(measure)
    assert repr(deserialize_measure(text, get_parameter_values(measure))) == repr(measure)


def test_description_format():
    assert json.loads(serialize_measure(ik.inner(ik.diou.using(beta=0.6), ratio=1.2))) == {
        "version": 2,
        "name": "diou",
        "modifiers": [{"name": "inner"}],
    }


def test_name_with_parameter_values():
    assert deserialize_measure("mpdiou", [4.0, 3.0]).parameters == {"image_size": (4, 3)}
    with pytest.raises(ValueError, match="takes 2 parameter values; got 1"):
        deserialize_measure("mpdiou", [4.0])
    with pytest.raises(ValueError, match="takes 0 parameter values; got 1"):
        deserialize_measure("iou", [4.0])


def test_description_selects_the_exact_definition_and_otherwise_the_name():
    original = define_constant(0.25)
    text = serialize_measure(original)
    define_constant(0.125)
    assert deserialize_measure(text, [2])(A, B) == 0.5
    from_another_process = json.dumps(json.loads(text) | {"id": "0"})
    assert deserialize_measure(from_another_process, [2])(A, B) == 0.25


@pytest.mark.parametrize(
    ("description", "message"),
    [
        ({"name": "undefined", "id": "0"}, "'undefined' is not defined in this process"),
        ({"name": "giou", "id": "0"}, "that name is built in"),
        ({"name": "giou", "version": 3}, "must have version 1 or 2; got 3"),
        ({"name": "giou", "modifiers": [{"name": "outer"}]}, "a modifier must be one of"),
    ],
)
def test_invalid_description(description, message):
    with pytest.raises(ValueError, match=message):
        deserialize_measure(json.dumps(description), [])


@pytest.mark.parametrize("dynamic", [False, True])
def test_serialization_in_a_compiled_function(dynamic):
    measures = [*MEASURES[-2:], define_constant(0.25)]

    def describe(x):
        texts = [serialize_measure(measure) for measure in (*measures, ik.inner("iou", ratio=2))]
        return x + 1, texts

    compiled = torch.compile(describe, backend="eager", fullgraph=True, dynamic=dynamic)
    assert compiled(torch.ones(2))[1] == describe(torch.ones(2))[1]


@pytest.mark.parametrize("measure", MEASURES, ids=repr)
def test_pickles_refer_to_public_names(measure):
    data = pickle.dumps(measure)
    strings = {value for _, value, _ in pickletools.genops(data) if isinstance(value, str)}
    assert {value for value in strings if value.startswith("ioukit")} == {"ioukit"}
    for clone in pickle.loads(data), copy.deepcopy(measure):
        assert repr(clone) == repr(measure)


SENDER = """
import pickle, sys, cloudpickle, ioukit as ik
SCALE = 0.25
@ik.measure(low=0)
def scaled(a, b, *, k=1.0):
    return SCALE * k
def define_local():
    @ik.measure
    def local(a, b):
        return 3 * scaled(a, b)
    return local
assert pickle.loads(pickle.dumps(scaled)) is scaled
sys.stdout.buffer.write(cloudpickle.dumps([scaled, scaled.using(k=2), ik.inner(define_local())]))
"""


def test_cloudpickle_sends_a_script_measure_by_value():
    sender = subprocess.run([sys.executable, "-c", SENDER], stdout=subprocess.PIPE, check=True)
    actual = [measure(A, B) for measure in pickle.loads(sender.stdout)]
    assert actual == pytest.approx([0.25, 0.5, 0.75])


def test_a_version_1_description_of_kld_has_no_value_for_use_sqrt():
    text = '{"version": 1, "name": "kld", "modifiers": [{"name": "inner"}]}'
    expected = "inner(kld.using(tau=2.0, factor=1.0, reverse=1.0), ratio=0.7)"
    assert repr(deserialize_measure(text, [2, 1, 1, 0.7])) == expected
