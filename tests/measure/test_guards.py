"""State that a user's formula captures is guarded or refused, and is freed with the measure."""

import gc
import logging
import sys
import weakref
from types import ModuleType

import numpy as np
import pytest
import torch

import ioukit as ik
from ioukit import _measure
from ioukit._measure import get_formula, get_measure, get_registered_measures, guards
from ioukit._measure.programs import FORMULAS, get_formula_by_key, get_pair_program

A, B = [0, 0, 2, 2], [0, 0, 6, 2]
IMPORTS = """
import argparse, array, collections, configparser, contextvars, dataclasses, enum, functools, io
import itertools, logging, math, os, pathlib, random, threading, time, types, warnings, weakref
import numpy as np, torch, ioukit as ik
"""


@pytest.fixture(autouse=True)
def _isolate_modules(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(_measure.registry, "_REGISTERED", get_registered_measures())
    monkeypatch.setenv("IOUKIT_TEST_K", "1")
    settings = ModuleType("user_settings")
    settings.k = 1
    monkeypatch.setitem(sys.modules, "user_settings", settings)


def define_formula(setup, body):
    """Return the globals of a notebook whose measure `custom` is k * a.size, for the body's k."""
    scope = {"__name__": "notebook"}
    source = f"@ik.measure\ndef custom(a, b):\n    {body}\n    return float(k) * a.size"
    exec(f"{IMPORTS}{setup}\n{source}", scope)
    return scope


SETTINGS_CLASS = """
class Defaults:
    k = 1
    def get(self, *_): return self.k
    __call__ = __float__ = __getitem__ = get
    scale = property(get)
class Settings(Defaults):
    def __init__(self): self.start_time, self.counter = time.time(), itertools.count()
x = Settings()
""".replace("return self.k", "return float(self.k)")
MODULE = "x = torch.nn.Linear(2, 2); x.k = torch.nn.Parameter(torch.ones(()), requires_grad=False)"
FILE = "path = pathlib.Path('settings.ini'); path.write_text('[loss]\\nk = 1')"
GUARDED = {
    "global": ("x = 1", "k = x", "x = 2"),
    "helper": ("def f(): return 1", "k = f()", "def f(): return 2"),
    "helper's global": ("x = 1\ndef f(): return x", "k = f()", "x = 2"),
    "default": ("def f(x=[1]): return x[0]", "k = f()", "f.__defaults__[0][0] = 2"),
    "function attribute": ("def f(): return f.k\nf.k = 1", "k = f()", "f.k = 2"),
    "closure": ("y = [1]; f = (lambda x: lambda: x[0])(y)", "k = f()", "y[0] = 2"),
    "decorated": ("y = [1]; f = torch.no_grad()(lambda x=y: x[0])", "k = f()", "y[0] = 2"),
    "partial": ("y = [1]; f = functools.partial(sum, y)", "k = f()", "y[0] = 2"),
    "bound method": ("y = {}; f = y.get", "k = f('k', 1)", "y['k'] = 2"),
    "namespace": ("x = argparse.Namespace(k=1)", "k = x.k", "x.k = 2"),
    "method": (SETTINGS_CLASS, "k = x.get()", "x.k = 2"),
    "property": (SETTINGS_CLASS, "k = x.scale", "Settings.k = 2"),
    "call": (SETTINGS_CLASS, "k = x()", "Defaults.k = 2"),
    "conversion": (SETTINGS_CLASS, "k = x", "x.k = 2"),
    "slots": ("class X: __slots__ = ['k']\nx = X(); x.k = 1", "k = x.k", "x.k = 2"),
    "computed name": ("x = types.SimpleNamespace(k1=1)", "k = getattr(x, f'k{1}')", "x.k1 = 2"),
    "absent attribute": ("x = types.SimpleNamespace()", "k = getattr(x, 'k', 1)", "x.k = 2"),
    "tensor": ("x = torch.ones(3)", "k = x[1]", "x[1] = 2"),
    "tensor data": ("x = torch.ones(3)", "k = x[1].item()", "x.numpy()[1] = 2"),
    "module parameter": (MODULE, "k = x.k", "x.k.data.fill_(2)"),
    "submodule": (
        "x = torch.nn.Sequential(torch.nn.PReLU(init=1)).requires_grad_(False)",
        "k = -x(-torch.ones(1))",
        "x[0].weight.data.fill_(2)",
    ),
    "environment": (
        "",
        "k = os.environ.get('IOUKIT_TEST_K', 1)",
        "os.environ['IOUKIT_TEST_K'] = '2'",
    ),
    "getenv": ("", "k = os.getenv('IOUKIT_TEST_K')", "os.environ['IOUKIT_TEST_K'] = '2'"),
    "iterator compared with None": ("x = iter([])", "k = 1 + (x is None)", "x = None"),
    "tested generator": (
        "x = types.SimpleNamespace(rng=np.random.default_rng())",
        "k = 1 if x.rng else 2",
        "x.rng = None",
    ),
    "native attribute": ("import ctypes; x = ctypes.c_double(1)", "k = x.value", "x.value = 2"),
    "float_info": ("import sys; x = 1", "k = x + sys.float_info.min", "x = 2"),
    "path": ("x = pathlib.Path('a')", "k = len(os.path.basename(x.name))", "x = x / 'bc'"),
    "dict view": ("y = {'k': 1}; x = y.values()", "k = sum(x)", "y['k'] = 2"),
    "methodcaller": (
        "import operator; y = [1]; f = operator.methodcaller('get', 'k', y)",
        "k = f({})[0]",
        "y[0] = 2",
    ),
    "cleared cache": (
        "x = 1; f = functools.cache(lambda: x); f()",
        "k = f()",
        "x = 2; f.cache_clear()",
    ),
    "cached result": (
        "f = functools.lru_cache(lambda: {'k': 1}); f()",
        "k = f()['k']",
        "f()['k'] = 2",
    ),
    "attrgetter": (
        "import operator; f = operator.attrgetter('j'); x = types.SimpleNamespace(j=1)",
        "k = f(x)",
        "x.j = 2",
    ),
    "long array": ("x = np.ones(1000)", "k = np.max(x)", "x[999] = 2"),
    "object array": ("x = np.array([{'k': 1}])", "k = x[0]['k']", "x[0]['k'] = 2"),
    "long list": ("x = [1] * 1000", "k = x[-1]", "x[999] = 2"),
    "long dict": ("x = dict.fromkeys(range(1000), 1)", "k = x[999]", "x[999] = 2"),
    "set": ("x = {1}", "k = max(x)", "x.add(2)"),
    "deque": ("x = collections.deque([1])", "k = x[-1]", "x.append(2)"),
    "bytearray": ("x = bytearray([1])", "k = x[0]", "x[0] = 2"),
    "array module": ("x = array.array('d', [1])", "k = x[0]", "x[0] = 2"),
    "chain map": ("x = collections.ChainMap({}, {'k': 1})", "k = x['k']", "x['k'] = 2"),
    "named tuple": ("x = collections.namedtuple('X', 'k')([1])", "k = x.k[0]", "x.k[0] = 2"),
    "enum": ("X = enum.Enum('X', 'A B'); x = X.A", "k = x.value", "x = X.B"),
    "thread local": ("x = threading.local(); x.k = 1", "k = x.k", "x.k = 2"),
    "unused entry": ("x = {'k': 1, 'ids': itertools.count()}", "k = x['k']", "x['k'] = 2"),
    "logging": ("x = 1", "logging.getLogger('x').debug('x'); print(end=''); k = x", "x = 2"),
    "import": ("import user_settings as x", "import user_settings as y; k = y.k", "x.k = 2"),
    "from import": ("import user_settings as x", "from user_settings import k", "x.k = 2"),
    "string buffer": ("x = io.StringIO('1')", "k = x.getvalue()", "x.write('2')"),
    "context variable": ("x = contextvars.ContextVar('x', default=1)", "k = x.get()", "x.set(2)"),
    "weak reference": ("y = {1}; x = weakref.ref(y)", "k = max(x())", "y.add(2)"),
    "globals()": ("x = 1", "k = globals()['x']", "x = 2"),
    "file": (FILE, "k = path.read_text()[-1]", "path.write_text('2')"),
    "ConfigParser.read": (
        FILE,
        "x = configparser.ConfigParser(); x.read(path); k = x['loss']['k']",
        "path.write_text('[loss]\\nk = 2')",
    ),
    "module attribute": ("import user_settings as x", "k = x.k", "x.k = 2"),
    "keyword default": ("def f(*, x=1): return x", "k = f()", "f.__kwdefaults__['x'] = 2"),
    "closed-over number": (
        "f = (lambda x: lambda: x)(1)",
        "k = f()",
        "f.__closure__[0].cell_contents = 2",
    ),
    "generator's global": ("x = 1", "k = sum(x for _ in range(1))", "x = 2"),
    "shadowed builtin": ("", "k = abs(1)", "abs = lambda x: 2"),
    "replaced code": ("f = lambda: 1", "k = f()", "f.__code__ = (lambda: 2).__code__"),
    "measure attribute": ("f = ik.iou.using(); f.k = 1", "k = f.k", "f.k = 2"),
    "measure by name": (
        "@ik.measure\ndef named(a, b): return 1",
        "return ik.inner('named')(a, b) * a.size",
        "@ik.measure\ndef named(a, b): return 2",
    ),
    "inner measure's global": (
        "x = 1; f = ik.measure(lambda a, b: x)",
        "return f(a, b) * a.size",
        "x = 2",
    ),
    "inner measure": (
        "y = [1]; f = ik.measure((lambda x: lambda a, b: x[0])(y))",
        "return f(a, b) * a.size",
        "y[0] = 2",
    ),
}


@pytest.mark.parametrize(("setup", "body", "edit"), GUARDED.values(), ids=GUARDED)
def test_changed_state_is_traced_again(setup, body, edit):
    scope = define_formula(setup, body)
    measure = scope["custom"]
    assert measure(A, B) == 4
    formula = get_formula(measure)
    assert measure(A, B) == 4
    assert get_formula(measure) is formula
    exec(edit, scope)
    assert measure(A, B) == 8


def test_grad_mode_is_read_on_each_call():
    measure = define_formula("", "k = 2 - torch.is_grad_enabled()")["custom"]
    a, b = np.float64([A]), np.float64([B])
    for _ in range(2):
        assert measure(a, b) == 4
        with torch.no_grad():
            assert measure(a, b) == 8


def test_a_repeated_trace_reuses_derived_shapes():
    body = "x.append((a.scaled(2), ik.parts.make_box(a.centre, b.sides))); k = 1"
    scope = define_formula("x = []", body)
    assert scope["custom"](A, B) == scope["custom"](A, B) == 4
    assert len(scope["x"]) > 2
    assert len(set(scope["x"])) == 1


def test_state_that_only_one_kind_of_shape_reads_is_guarded():
    scope = define_formula("x = [1]", "k = x[0] if len(a.sides) == 1 else 1")
    assert scope["custom"](A, B) == scope["custom"]([0, 4], [0, 6], fmt="interval") == 4
    scope["x"][0] = 2
    assert scope["custom"]([0, 4], [0, 6], fmt="interval") == 8


REFUSED = [
    ("x = itertools.count()", "k = next(x)"),
    ("x = {'k': [iter(range(9))]}", "k = next(x['k'][0])"),
    ("x = np.random.default_rng()", "k = x.random()"),
    ("", "k = np.random.rand()"),
    ("", "k = torch.rand(())"),
    ("", "k = torch.empty(()).uniform_()"),
    ("", "k = random.random()"),
    ("", "k = time.perf_counter()"),
    ("x = iter([1, 2])", "k = sum(x)"),
    ("x = 0", "global x; x += 1; k = x"),
]


@pytest.mark.parametrize(("setup", "body"), REFUSED, ids=[x[1] for x in REFUSED])
def test_unrepeatable_formula_is_refused(setup, body):
    measure = define_formula(setup, body)["custom"]
    for _ in range(2):
        with pytest.raises(TypeError, match=r"custom .* consecutive traces.*the value a parameter"):
            measure(A, B)


def test_state_that_becomes_unrepeatable_is_refused_until_it_is_replaced():
    scope = define_formula("x = [1]", "k = sum(x)")
    assert scope["custom"](A, B) == 4
    scope["x"] = iter([2])
    for _ in range(2):
        with pytest.raises(TypeError, match="consecutive traces"):
            scope["custom"](A, B)
    scope["x"] = [2]
    assert scope["custom"](A, B) == 8


def test_state_that_becomes_invalid_raises_the_formulas_own_error():
    scope = define_formula("x = {'k': 1}", "k = x['k']")
    assert scope["custom"](A, B) == 4
    scope["x"].clear()
    with pytest.raises(KeyError):
        scope["custom"](A, B)


def test_edits_reach_modified_measures_and_names():
    scope = define_formula("x = 1", "k = x")
    original, modified = scope["custom"], ik.focaler(ik.inner(scope["custom"]), upper=1)
    assert modified(A, B) == pytest.approx(4)
    exec("x = 2\n@ik.measure\ndef custom(a, b): return 3 * a.size", scope)
    assert modified(A, B) == pytest.approx(8)
    assert (original(A, B), get_measure("custom")(A, B)) == (8, 12)


def test_a_formula_that_reads_only_constants_is_not_traced_again(monkeypatch):
    setup = "x = (1, 2); g = ik.measure(lambda a, b: 0)\ndef f(y=1): return y * math.cos(0 * np.pi)"
    scope = define_formula(setup, "g(a, b); k = sum(f() * y for y in x)")
    assert scope["custom"](A, B) == 12
    monkeypatch.setattr(guards.Guard, "_run", lambda *_: pytest.fail("traced again"))
    scope["size"] = []  # the formula reads only an attribute with this name
    assert scope["custom"](A, B) == 12


def trace_measure(measure):
    return get_pair_program(get_formula(measure).key, "xyxy")


def test_superseded_revisions_are_freed_and_their_keys_stay_valid():
    scope = define_formula("x = 0", "k = x")
    measure = ik.inner(scope["custom"])
    trace_measure(measure)
    first_key, formula_count = get_formula(measure).key, len(FORMULAS)
    for value in range(1, 20):
        scope["x"] = value
        trace_measure(measure)
    gc.collect()
    assert len(FORMULAS) <= formula_count + 1
    assert first_key not in FORMULAS
    assert get_formula_by_key(first_key) is get_formula(measure)


def test_redefined_measures_are_freed():
    measure = define_formula("x = 0", "k = x")["custom"]
    trace_measure(ik.inner(measure))
    formula = get_formula(measure)
    key, reference = formula.key, weakref.ref(formula)
    del measure, formula
    define_formula("x = 1", "k = x")
    gc.collect()
    assert reference() is None
    with pytest.raises(KeyError, match="has been freed"):
        get_formula_by_key(key)


@pytest.mark.slow
def test_compiler_reset_applies_an_edit():
    scope = define_formula("x = torch.ones(())", "k = x")
    measure, a, b = scope["custom"], torch.tensor(A).float(), torch.tensor(B).float()
    compiled = torch.compile(lambda a, b: measure(a, b), backend="eager", fullgraph=True)
    assert compiled(a, b) == 4
    scope["x"] += 1
    torch.compiler.reset()
    assert compiled(a, b) == 8


def test_a_logger_level_is_guarded():
    logger = logging.Logger("formula", 10)
    measure = ik.measure(lambda a, b: logger.level * ik.iou(a, b))
    assert measure([0, 0, 1, 1], [0, 0, 1, 1]) == 10
    logger.setLevel(20)
    assert measure([0, 0, 1, 1], [0, 0, 1, 1]) == 20
