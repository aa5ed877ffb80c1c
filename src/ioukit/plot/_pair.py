"""One pair of shapes, with the terms that measures are computed from."""

from collections.abc import Iterable
from typing import Literal, cast

import numpy as np
from matplotlib.axes import Axes
from matplotlib.patches import Polygon
from matplotlib.path import Path
from matplotlib.transforms import Bbox
from numpy.typing import ArrayLike

from ioukit._geometry.formats import Format, FormatName, get_format
from ioukit._measure import Measure
from ioukit._operators.convert import bounding_box, convert
from ioukit._utils.names import make_choice_error
from ioukit._utils.typing import Array
from ioukit.experiments import _comparison
from ioukit.plot import _style

# No loss has these colours.
_A_COLOUR, _B_COLOUR = "#004488", "#BB5566"
_INTERSECTION_COLOUR, _LINE_COLOUR = "#F0E442", "0.35"
_VIEWS = ("ground", "height")


def pair(
    a: ArrayLike,
    b: ArrayLike,
    ax: Axes | None = None,
    *,
    fmt: FormatName = "xyxy",
    view: Literal["ground", "height"] = "ground",
) -> Axes:
    """Plot two shapes with their intersection, enclosure or hull, centre distance and diagonal.

    2-D shapes are drawn in image coordinates, with y down.

    Args:
        a: One shape: (4,) for a box, or (K, 2) for a polygon.
        b: Another shape.
        ax: The axes to draw on. By default, those of a new pyplot figure.
        fmt: The format of both.
        view: For 3-D boxes, "ground" draws the footprints and "height" the z intervals. The
            legend's values are those of that view.

    Returns:
        The axes.
    """
    shape_format = get_format(fmt, "plot.pair", a)
    if view not in _VIEWS:
        raise make_choice_error("view", view, _VIEWS)
    a = _comparison.validate_single_shape(a, "a", shape_format)
    b = _comparison.validate_single_shape(b, "b", shape_format)
    ax = _style.get_axes(ax)
    if shape_format.dimensions == 1:
        _draw_intervals(ax, a, b, "Position")
    elif shape_format.dimensions == 2:
        _draw_polygons(ax, a, b, shape_format)
        ax.yaxis.set_inverted(True)
    elif view == "height":
        heights = bounding_box([a, b], fmt, "xyzxyz")[:, 2::3]
        _draw_intervals(ax, heights[0], heights[1], "z")
    else:
        # Rotated boxes are enclosed by their hull, and axis-aligned ones by a box.
        footprint_fmt: FormatName = "xyxy" if shape_format.is_axis_aligned else "cxcywh_rad_cw"
        a_footprint, b_footprint = bounding_box([a, b], fmt, footprint_fmt)
        _draw_polygons(ax, a_footprint, b_footprint, get_format(footprint_fmt))
    ax.legend(loc="upper left", bbox_to_anchor=(1, 1), frameon=False)
    return ax


def table(
    a: ArrayLike,
    b: ArrayLike,
    ax: Axes | None = None,
    *,
    fmt: FormatName = "xyxy",
    measures: Iterable[Measure | str] | None = None,
) -> Axes:
    """Draw a table of each measure's value and loss for one pair.

    Args:
        a: The prediction: (4,) for a box, or (K, 2) for a polygon.
        b: The target.
        ax: The axes to draw on. By default, those of a new pyplot figure.
        fmt: The format of both.
        measures: By default, all that support `fmt` and have no required parameter.

    Returns:
        The axes.
    """
    rows = [
        [_style.format_label(result.name), *result.format_cells()]
        for result in _comparison.compute_measures(a, b, fmt, measures)
    ]
    ax = _style.get_axes(ax)
    ax.set_axis_off()
    height = min(1.0, 0.07 * (len(rows) + 1))
    table_artist = ax.table(
        rows,
        colLabels=["Measure", "Value", "Loss"],
        colWidths=[
            max(8, *(len(cell) + 1 for cell in column)) for column in zip(*rows, strict=True)
        ],
        colLoc="right",
        edges="open",
        bbox=Bbox.from_bounds(0, 1 - height, 1, height),
    )
    table_artist.auto_set_font_size(False)
    for (row, column), cell in table_artist.get_celld().items():
        cell.PAD = 0.02
        cell.visible_edges = "B" if row == 0 else ""
        cell.set_text_props(ha="right" if column else "left")
    return ax


def _draw_polygons(ax: Axes, a: Array, b: Array, shape_format: Format) -> None:
    geometry = _comparison.compute_geometry(a, b, shape_format.name)
    a_vertices, b_vertices = _get_vertices(a, shape_format), _get_vertices(b, shape_format)
    vertices = np.vstack([a_vertices, b_vertices])
    enclosure: Array
    if shape_format.is_axis_aligned:
        bounds: Array = np.hstack([vertices.min(axis=0), vertices.max(axis=0)])
        enclosure = convert(bounds, "xyxy", "polygon")
        names = "Enclosure", "Diagonal"
    else:
        enclosure, names = _compute_convex_hull(vertices), ("Hull", "Diameter")

    ax.add_patch(Polygon(a_vertices, fill=False, color=_A_COLOUR, linewidth=2, label="A", zorder=2))
    ax.add_patch(Polygon(b_vertices, fill=False, color=_B_COLOUR, linewidth=2, label="B", zorder=2))
    intersection = Polygon(
        a_vertices,
        facecolor=_INTERSECTION_COLOUR,
        label=f"Intersection I = {geometry.intersection:.4g}",
    )
    ax.add_patch(intersection)
    intersection.set_clip_path(
        Path(np.vstack([b_vertices, b_vertices[:1]]), closed=True), ax.transData
    )
    text = f"{names[0]} C = {geometry.enclosure:.4g}"
    ax.add_patch(
        Polygon(enclosure, facecolor="0.95", edgecolor=_LINE_COLOUR, ls="--", label=text, zorder=0)
    )

    distances = np.linalg.norm(enclosure[:, None] - enclosure, axis=-1)
    ends = enclosure[list(np.unravel_index(distances.argmax(), distances.shape))]
    ax.plot(*ends.T, ":", color=_LINE_COLOUR, label=f"{names[1]} c = {geometry.diameter:.4g}")
    centre = _compute_centroid(b_vertices) if shape_format.is_list else b_vertices.mean(axis=0)
    _draw_centre_line(ax, np.array([centre + geometry.centre_offset, centre]), geometry)
    _style.set_square_limits(ax, vertices)
    ax.locator_params(nbins=5)


def _get_vertices(shape: Array, shape_format: Format) -> Array:
    """The (K, 2) outline of the region that measures use."""
    origin = (0, 0) if shape_format.is_relative else None
    vertices = convert(shape, cast(FormatName, shape_format.name), "polygon", points=origin)
    if _comparison.is_crossed_quadrilateral(vertices):
        return _compute_convex_hull(vertices)
    return vertices


def _draw_intervals(ax: Axes, a: Array, b: Array, axis: str) -> None:
    geometry = _comparison.compute_geometry(a, b, "interval")
    for row, (ends, name, colour) in enumerate([(a, "A", _A_COLOUR), (b, "B", _B_COLOUR)]):
        ax.barh(row, ends[1] - ends[0], 0.5, ends[0], fill=False, edgecolor=colour, linewidth=2)
        ax.patches[-1].set_label(name)
    start, text = max(a[0], b[0]), f"Intersection I = {geometry.intersection:.4g}"
    ax.barh(0.5, geometry.intersection, 1.5, start, color=_INTERSECTION_COLOUR, zorder=0.5)[
        0
    ].set_label(text)
    start, text = min(a[0], b[0]), f"Enclosure C = c = {geometry.enclosure:.4g}"
    (enclosure,) = ax.barh(0.5, geometry.enclosure, 1.8, start, color="0.95", zorder=0)
    enclosure.set(edgecolor=_LINE_COLOUR, linestyle="--", label=text)
    _draw_centre_line(ax, np.array([[a.mean(), 0.5], [b.mean(), 0.5]]), geometry)
    ax.use_sticky_edges = False
    ax.set_yticks([0, 1], ["A", "B"])
    ax.set(xlabel=axis, ylabel="Shape", ylim=(1.6, -0.6))
    ax.locator_params("x", nbins=5)


def _draw_centre_line(ax: Axes, centres: Array, geometry: _comparison.PairGeometry) -> None:
    text = f"Centre distance \N{GREEK SMALL LETTER RHO} = {geometry.centre_distance:.4g}"
    ax.plot(*centres.T, "o-", color="black", markersize=4, label=text)


def _compute_centroid(polygon: Array) -> Array:
    """The centroid as the measures compute it, from its offset to the bounding box's centre."""
    enclosure = convert(bounding_box(polygon, "polygon", "xyxy"), "xyxy", "polygon")
    centre: Array = enclosure.mean(axis=0)
    return centre + _comparison.compute_geometry(polygon, enclosure, "polygon").centre_offset


def _compute_convex_hull(points: Array) -> Array:
    """The convex hull's vertices, by Andrew's monotone chain. Measures compute only its area."""
    ordered = sorted({complex(*point) for point in points}, key=lambda z: (z.real, z.imag))
    vertices = []
    for sequence in (ordered, ordered[::-1]):
        chain: list[complex] = []
        for z in sequence:
            while (
                len(chain) > 1 and ((chain[-1] - chain[-2]).conjugate() * (z - chain[-1])).imag <= 0
            ):
                chain.pop()
            chain.append(z)
        vertices += chain[:-1] or chain
    return np.array([(z.real, z.imag) for z in vertices])
