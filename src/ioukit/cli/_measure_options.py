"""Parse the --measure and --loss options."""

import ast
import importlib
import importlib.util
import re
import sys
import traceback
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType
from typing import Annotated, Any

import typer

import ioukit
from ioukit._measure import Measure, get_formula, get_parameter_values, get_registered_measures
from ioukit._measure.programs import get_pair_program
from ioukit._utils.names import make_choice_error
from ioukit.experiments._losses import BASELINES, LossLike, get_loss

MEASURE_SYNTAX_HELP = (
    "a call such as 'ciou.using(gate=0.5)', or your own as module:name or file.py:name"
)
LossOption = Annotated[
    list[str] | None,
    typer.Option(help=f"Repeatable. A measure's name, l1, l2, {MEASURE_SYNTAX_HELP}."),
]
MeasureOption = Annotated[
    list[str] | None, typer.Option(help=f"Repeatable. A measure's name, {MEASURE_SYNTAX_HELP}.")
]

_user_modules: dict[Path, ModuleType] = {}


def parse_losses(texts: Iterable[str]) -> list[LossLike]:
    """Parse measures and baselines, which must support axis-aligned boxes."""
    losses = []
    for text in texts:
        with _wrap_option_errors("--loss", text):
            losses.append(_parse_expression(text, BASELINES))
            get_loss(losses[-1])
    return _deduplicate(losses)


def parse_measure(text: str) -> Measure:
    """Parse a measure, without checking which formats it supports."""
    with _wrap_option_errors("--measure", text):
        measure: Measure = _parse_expression(text, ())
        _ = get_parameter_values(measure)  # raises if a required parameter is missing
    return measure


def parse_measures(texts: Iterable[str], fmt: str | None = None) -> list[Measure]:
    """Parse measures, which must support `fmt` or by default axis-aligned boxes."""
    measures = []
    for text in texts:
        measures.append(measure := parse_measure(text))
        with _wrap_option_errors("--measure", text):
            if fmt is None:
                get_loss(measure)
            else:
                get_pair_program(get_formula(measure).key, fmt)
    return _deduplicate(measures)


@contextmanager
def _wrap_option_errors(option: str, text: str) -> Iterator[None]:
    """Convert any exception to a ValueError that names the option and the line of user code."""
    try:
        yield
    except Exception as error:
        files = {module.__file__ for module in _user_modules.values()}
        frames = [f for f in traceback.extract_tb(error.__traceback__) if f.filename in files]
        location = f"{frames[-1].filename}, line {frames[-1].lineno}: " if frames else ""
        error_type = (
            "" if isinstance(error, ValueError | TypeError) else f"{type(error).__name__}: "
        )
        raise ValueError(f"{option} {text!r}: {location}{error_type}{error}") from None


def _deduplicate(losses: list[Any]) -> list[Any]:
    """Remove duplicates. Results are keyed by name, so names must be unique."""
    by_name: dict[str, Any] = {}
    for loss in losses:
        first = by_name.setdefault(str(loss), loss)
        if _get_formula_key(first) != _get_formula_key(loss):
            raise ValueError(f"two different losses are named {loss}; rename one")
    return list(by_name.values())


def _get_formula_key(loss: LossLike) -> str | None:
    return get_formula(loss).key if isinstance(loss, Measure) else None


def _parse_expression(text: str, baselines: Iterable[str]) -> Any:
    source, _, expression = text.rpartition(":")
    if text.endswith(".py"):
        raise ValueError(f"name the measure too, as in {text}:NAME")
    expression = re.sub(r"\b(ik|ioukit)\.", "", expression)  # as pasted from Python
    names: dict[str, Any] = {**get_registered_measures(), **{name: name for name in baselines}}
    if source:
        namespace = vars(_import_user_module(source))
        names = {name: x for name, x in namespace.items() if isinstance(x, Measure)}
        if expression in namespace and expression not in names:
            raise TypeError(f"{expression} is not a measure; decorate it with @ik.measure")
        if not names:
            raise ValueError(f"{source} defines no measure with @ik.measure")
    try:
        tree = ast.parse(expression.strip(), mode="eval").body
    except SyntaxError:
        raise make_choice_error("the name", expression, names) from None
    return _evaluate_node(tree, names)


def _evaluate_node(node: ast.expr, names: Mapping[str, Any]) -> Any:
    """Evaluate a restricted Python expression: names, `.using` and modifier calls."""
    match node:
        case ast.Name(name):
            if name not in names and name in _get_modifiers():
                raise ValueError(f'{name} modifies a measure, as in "{name}(ciou)"')
            if name not in names and name.lower() not in names:
                raise make_choice_error("the name", name, names)
            return names.get(name) or names[name.lower()]
        case ast.Call(ast.Attribute(base, "using"), [], keywords):
            return _evaluate_measure(base, names).using(**_evaluate_keywords(keywords))
        case ast.Call(ast.Name(name), [base, *rest], keywords):
            modifiers = _get_modifiers()
            if name not in modifiers:
                raise make_choice_error("a modifier", name, modifiers)
            return modifiers[name](
                _evaluate_measure(base, names),
                *map(_evaluate_literal, rest),
                **_evaluate_keywords(keywords),
            )
        case ast.Tuple():
            raise ValueError("expected one measure; repeat the option for more")
    raise make_choice_error("the name", ast.unparse(node).replace(" - ", "-"), names)


def _evaluate_measure(node: ast.expr, names: Mapping[str, Any]) -> Measure:
    result = _evaluate_node(node, names)
    if not isinstance(result, Measure):
        raise TypeError(f"{result} takes no parameters or modifiers")
    return result


def _evaluate_keywords(keywords: list[ast.keyword]) -> dict[str, Any]:
    return {str(keyword.arg): _evaluate_literal(keyword.value) for keyword in keywords}


def _evaluate_literal(node: ast.expr) -> Any:
    try:
        return ast.literal_eval(node)
    except ValueError:
        raise ValueError(f"a parameter must be a number; got {ast.unparse(node)}") from None


def _get_modifiers() -> dict[str, Any]:
    exported = {name: getattr(ioukit.measures, name) for name in ioukit.measures.__all__}
    return {name: x for name, x in exported.items() if not isinstance(x, Measure)}


def _import_user_module(source: str) -> ModuleType:
    """Import a user's module or file. As with `python`, its directory is added to sys.path."""
    is_file = source.endswith(".py")
    path = Path(source).expanduser().resolve()
    directory = str(path.parent if is_file else Path.cwd())
    if directory not in sys.path:
        sys.path.append(directory)
    if not is_file:
        return _user_modules.setdefault(path, importlib.import_module(source))
    if path not in _user_modules:
        if not path.is_file():
            raise ValueError(f"there is no file {path}")
        # The file's stem could shadow an imported module.
        spec = importlib.util.spec_from_file_location(f"_ioukit_user_{len(_user_modules)}", path)
        assert spec is not None
        assert spec.loader is not None
        _user_modules[path] = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(_user_modules[path])
    return _user_modules[path]
