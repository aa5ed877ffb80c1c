"""Write docs/measures.md from the measures' own docstrings and declarations.

Run it as `python -m tests.support.measures_page`.
"""

import inspect
import re
import textwrap
from functools import cache
from pathlib import Path

import ioukit as ik
from ioukit._geometry.formats import FORMATS
from ioukit._geometry.shape import NoMeaningError
from ioukit._measure import get_formula, get_registered_measures, is_built_in
from ioukit._measure.modifiers import MODIFIERS
from ioukit._utils.names import get_display_name

PAGE = Path(__file__).parents[2] / "docs" / "measures.md"
SHAPES = {
    "box": "xyxy",
    "rotated box": "cxcywh_rad_cw",
    "polygon": "polygon",
    "interval": "interval",
    "3-D box": "xyzxyz",
    "3-D box with yaw": "cxcyczwhd_yaw",
    "3-D box with any rotation": "cxcyczwhd_wxyz",
    "pose": "pose",
    "mask": "mask",
}

INTRODUCTION = """\
<!-- Generated from the docstrings by `python -m tests.support.measures_page`. -->

# Measures

Select a variant of IoU, and set its parameters. Each has the same calls and
[edge cases](reference.md#edge-cases), and its loss is 1 minus its value. You can also
[write your own](writing-a-measure.md).

```python
>>> import ioukit as ik
>>> pred, target = [[1, 1, 5, 4]], [[1.5, 0.25, 5.25, 4.25]]
>>> ik.siou.loss(pred, target).round(4)
np.float64(0.3711)
>>> ik.mpdiou.using(image_size=(10, 10)).loss(pred, target).round(4)
np.float64(0.3683)
>>> ik.inner(ik.ciou, ratio=0.7).loss(pred, target).round(4)
np.float64(0.4165)

```

{table}

- The square and log modes rescale by the range's lower bound, and refuse a measure without one.
- A measure that is *only a loss* does not rank pairs, so NMS, matching and evaluation refuse it.
- A *surrogate* is not an overlap: it compares the boxes as Gaussians. Disjoint boxes score above 0,
  and a square's angle has no effect.
- A new parameter value compiles nothing, except that a default marked ‡ has its own, faster kernel.

## Notation

A prime marks the second shape, the target.

| Symbol | Meaning |
|---|---|
| l, t, r, b, w, h | The first box's edges, width and height |
| I, U | The sizes of the intersection and the union |
| C, c | The size and diameter of the enclosing box, or for other shapes of the convex hull |
| cw, ch | The enclosing box's width and height |
| m = (dx, dy), d | The offset between the centres, and its length |
| S | A box's covariance, R diag(w², h²) Rᵀ / 4 for its rotation R |
| sg(x) | Stop gradient: x, detached |
"""

MODIFIER_NOTES = """\
## Modifiers

A modifier takes a measure, or its name, and returns a measure that is still one kernel. `.using`
on the result sets the parameters of both.

`inner` and `focaler` wrap any measure, including each other. They keep its `low` if it is a
built-in IoU plus or minus a term, and lower it by 1 otherwise. Around a measure that is not IoU
minus a penalty, the result can exceed 1. `alpha` has a `low` of -1 for each penalty.
"""


@cache
def _get_traced_pair(fmt):
    """One pair for all measures, which then share its memoized intersection and enclosure."""
    shapes = []

    def decode_shapes(inputs, _):
        shapes.extend(map(FORMATS[fmt].decode_shape, inputs))
        return inputs

    FORMATS[fmt].trace(decode_shapes, 2)
    return shapes


def _format_shapes(measure):
    def is_supported(fmt):
        formula = get_formula(measure)
        try:
            formula.compute_value(*_get_traced_pair(fmt), [0.5] * formula.parameter_count)
        except NoMeaningError:
            return False
        return True

    names = [name for name, fmt in SHAPES.items() if is_supported(fmt)]
    if len(names) >= len(SHAPES) - 1:
        return " but ".join(["all", *[f"{name}s" for name in SHAPES if name not in names]])
    return ", ".join(names)


def _format_parameters(signature):
    def format_parameter(name, default):
        if default is None:
            return f"`{name}={signature.hints[name]}`, required"
        if isinstance(default, tuple):
            return f"`{name}={default}`"
        text = str(bool(default)) if name in signature.flags else f"{default:g}"
        return f"`{name}={text}`{'‡' * (name in signature.inline)}"

    return ", ".join(format_parameter(*item) for item in signature.defaults.items())


def _format_limits(signature):
    return ", ".join(f"`{limit}`" for limit in signature.limits)


def _format_list(block):
    """Convert a Google-style docstring section to Markdown."""
    title, _, body = block.partition("\n")
    items = [" ".join(item.split()) for item in re.split(r"\n(?=\S)", textwrap.dedent(body))]
    if title == "Args:":
        return "\n".join(re.sub(r"^(\w+):", r"- `\1`:", item) for item in items)
    return f"**{title}** {' '.join(items)}"


def _format_docstring(docstring):
    """Convert a docstring to Markdown, without its example."""
    blocks = []
    for block in inspect.cleandoc(docstring).split("\n\n"):
        if block.startswith("    "):
            blocks.append(f"```text\n{textwrap.dedent(block)}\n```")
        elif block.startswith(("Args:", "References:")):
            blocks.append(_format_list(block))
        elif not block.startswith((">>>", "Examples:", "Methods:", "Returns:")):
            blocks.append(re.sub("^(Source:|Other implementations:)", r"**\1**", block))
    return "\n\n".join(blocks)


def _format_section(level, title, docstring, signature=None, shapes=None):
    facts = [f"Shapes: {shapes}."] if shapes else []
    if signature and signature.defaults:
        limits = f", with {_format_limits(signature)}" if signature.limits else ""
        facts.append(f"Parameters: {_format_parameters(signature)}{limits}.")
    blocks = f"{'#' * level} {title}", _format_docstring(docstring), " ".join(facts)
    return "\n\n".join(filter(None, blocks)) + "\n"


def _format_row(measure):
    formula, name = get_formula(measure), get_display_name(measure.name)
    notes = ["only a loss"] * formula.loss_only + ["surrogate"] * ("surrogate" in measure.__doc__)
    cells = (
        f"[{name}](#{name.lower().replace(' ', '-')})",
        f"`ik.{measure.name}`",
        "up to 1" if formula.low is None else f"{formula.low:.3g} to 1",
        _format_shapes(measure),
        ", ".join(notes),
    )
    return f"| {' | '.join(cells)} |"


def render_page():
    measures = [m for m in get_registered_measures().values() if is_built_in(m)]
    measures.sort(key=lambda m: "surrogate" in m.__doc__)
    header = "| Measure | Name | Range | Shapes | Note |", "|---|---|---|---|---|"
    sections = [
        INTRODUCTION.format(table="\n".join([*header, *map(_format_row, measures)])),
        "## Formulas\n",
    ]
    sections += [
        _format_section(3, get_display_name(m.name), m.__doc__, m._definition.signature)
        for m in measures
    ]
    sections.append(MODIFIER_NOTES)
    sections += [
        _format_section(
            3, f"`ik.{name}`", x.public.__doc__, x.signature, _format_shapes(x.public(ik.iou))
        )
        for name, x in MODIFIERS.items()
        if name in ik.__all__
    ]
    options = list(inspect.signature(ik.nn.WiseIoULoss).parameters.values())
    defaults = ", ".join(f"`{option.name}={option.default!r}`" for option in options)
    sections += [
        _format_section(2, "`ik.nn.WiseIoULoss`", ik.nn.WiseIoULoss.__doc__),
        f"Options: {defaults}.\n",
    ]
    return "\n".join(sections)


if __name__ == "__main__":
    PAGE.write_text(render_page(), encoding="utf-8")
