"""Plots, checked through their artists and rendered pixels."""

from itertools import combinations

import numpy as np
import pytest
import shapely
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.colors import LogNorm, to_rgb
from matplotlib.figure import Figure
from matplotlib.quiver import Quiver
from matplotlib.text import Text

import ioukit as ik
from ioukit import plot
from ioukit.experiments import _comparison, _samples, regression
from ioukit.plot import figures
from tests.support.slow_parameters import mark_slow_except

BUILT_IN_MEASURES = [x for x in vars(ik).values() if isinstance(x, ik.Measure)]


@pytest.fixture
def ax():
    return Figure().subplots()


def get_artist(ax, prefix):
    (artist,) = (x for x in [*ax.patches, *ax.lines] if x.get_label().startswith(prefix))
    return artist


def parse_label_value(artist):
    return float(artist.get_label().split("= ")[-1])


PAIRS = {
    "xywh": ([-3, -2, 4, 3], [-1, -1, 4, 4]),
    "cxcywh_deg_ccw": ([0, 0, 5, 2, 30], [1, 1, 4, 3, -50]),
    "polygon": ([[0, 0], [4, 0], [4, 1], [1, 1], [1, 4], [0, 4]], [[-1, 3], [3, -1], [5, 3.5]]),
}


@pytest.mark.parametrize("fmt", PAIRS)
def test_pair_matches_shapely(ax, fmt):
    assert plot.pair(*PAIRS[fmt], ax, fmt=fmt) is ax
    a, b = (shapely.Polygon(ik.convert(x, fmt, "polygon")) for x in PAIRS[fmt])
    is_axis_aligned = fmt == "xywh"
    enclosure = (a | b).envelope if is_axis_aligned else (a | b).convex_hull
    drawn = get_artist(ax, "Enclosure" if is_axis_aligned else "Hull")
    assert (shapely.Polygon(drawn.get_xy()) ^ enclosure).area < 1e-9
    assert parse_label_value(drawn) == pytest.approx(enclosure.area, rel=1e-3)

    diameter = max(
        np.hypot(*np.subtract(*ends)) for ends in combinations(enclosure.exterior.coords, 2)
    )
    assert shapely.LineString(get_artist(ax, "Dia").get_xydata()).length == pytest.approx(diameter)
    centres = [a.centroid.coords[0], b.centroid.coords[0]]
    np.testing.assert_allclose(get_artist(ax, "Centre").get_xydata(), centres, atol=1e-9)

    intersection = get_artist(ax, "Intersection")
    assert parse_label_value(intersection) == pytest.approx((a & b).area, rel=1e-3)
    ax.get_legend().remove()
    canvas = FigureCanvasAgg(ax.figure)
    canvas.draw()
    pixels = np.asarray(canvas.buffer_rgba())[..., :3] / 255
    filled_pixel_count = np.isclose(pixels, to_rgb(intersection.get_facecolor())).all(axis=-1).sum()
    pixels_per_unit = abs(np.linalg.det(ax.transData.get_matrix()))
    assert filled_pixel_count / pixels_per_unit == pytest.approx((a & b).area, rel=0.15)
    assert ax.yaxis_inverted()


@pytest.mark.parametrize(
    ("fmt", "a", "b"),
    [
        ("xyzxyz", [0, 0, 0, 2, 3, 4], [1, 1, -1, 5, 5, 2.5]),
        ("kitti", [2, 3, 4, 0, 1, 0, 0.4], [3, 2, 5, 1, 2, -1, -0.3]),
        ("cxcyczwhd_yaw", [0, 0, 1, 4, 3, 2, 0.4], [1, -1, 2, 5, 2, 3, -0.3]),
    ],
)
def test_footprint_area_times_height_is_the_volume(fmt, a, b):
    views = [plot.pair(a, b, Figure().subplots(), fmt=fmt, view=v) for v in ("ground", "height")]
    area, height = (parse_label_value(get_artist(view, "Intersection")) for view in views)
    assert area * height == pytest.approx(
        _comparison.compute_geometry(a, b, fmt).intersection, rel=1e-3
    )


def test_crossed_quadrilateral_is_drawn_as_the_simple_one(ax):
    plot.pair([[0, 0], [2, 2], [2, 0], [0, 2]], [[0, 0], [1, 0], [0, 1]], ax, fmt="polygon")
    assert shapely.Polygon(get_artist(ax, "A").get_xy()).equals(shapely.box(0, 0, 2, 2))


def test_table_lists_values_and_losses(ax):
    assert plot.table([0, 0, 1, 1], [1, 1, 2, 2], ax, measures=["giou"]) is ax
    cells = ax.tables[0].get_celld()
    assert [cells[1, i].get_text().get_text() for i in range(3)] == ["GIoU", "-0.5000", "1.5000"]


def test_correlation_plots_giou_against_iou(ax):
    assert plot.correlation("giou", ax) is ax
    _, overlapping, disjoint = (line.get_xydata() for line in ax.lines)
    assert len(overlapping) + len(disjoint) == 10_000
    gaps = overlapping[:, 0] - overlapping[:, 1]
    assert gaps.min() == pytest.approx(0, abs=1e-12)  # nested pairs
    assert gaps.max() > 0.3
    assert len(disjoint) > 1000
    assert ((disjoint[:, 0] == 0) & (disjoint[:, 1] > -1) & (disjoint[:, 1] <= 0)).all()


@pytest.mark.parametrize(("norm", "order"), [("l1", 1), ("l2", 2)])
def test_equidistant_boxes_have_distinct_measures(ax, norm, order):
    assert plot.same_distance(norm, ax) is ax
    drawn = np.array([[*x.get_center(), x.get_width(), x.get_height()] for x in ax.patches])
    targets, boxes = drawn[::2], drawn[1::2]
    assert np.linalg.norm(boxes - targets, order, axis=1) == pytest.approx([_samples.DISTANCE] * 4)
    displayed = np.array([x.get_text().split()[1::2] for x in ax.get_xticklabels()], float).T
    for values, measure in zip(displayed, (ik.iou, ik.giou), strict=True):
        assert values == pytest.approx(measure(boxes, targets, fmt="cxcywh"), abs=0.005)
        assert len(set(values)) == 4


def test_only_l1_and_l2_depend_on_scale(ax):
    assert plot.scale(ax=ax) is ax
    powers = [np.polyfit(*np.log(line.get_xydata().T), 1)[0] for line in ax.lines]
    assert powers == pytest.approx([2, 1, 0, 0], abs=1e-9)


@pytest.mark.parametrize("loss", ["iou", "giou", "diou"])
def test_landscape_marks_zero_gradients(ax, loss):
    assert plot.landscape(loss, ax, size=(2, 2), target=(6, 4)) is ax
    (arrows,) = (x for x in ax.collections if isinstance(x, Quiver))
    assert (arrows.X * arrows.U + arrows.Y * arrows.V < 0).all()  # all point toward the target
    dots = ax.lines[0].get_xydata()
    positions = abs(np.vstack([dots, arrows.XY]))
    nested, disjoint = (positions < (2, 1)).all(axis=1), (positions > (4, 3)).any(axis=1)
    expected_zero = {"iou": nested | disjoint, "giou": nested, "diou": ~positions.any(axis=1)}[loss]
    assert list(np.flatnonzero(expected_zero)) == list(range(len(dots)))


def test_trajectories_show_the_box_at_a_step(ax):
    path = regression.trajectory("giou", regression.STARTS["diagonal"], steps=30)
    assert plot.trajectories({"giou": path}, ax, step=20) is ax
    box = get_artist(ax, "GIoU")
    assert [*box.get_center(), box.get_width(), box.get_height()] == pytest.approx(path[20])
    assert to_rgb(box.get_edgecolor()) == to_rgb(plot.colour(ik.giou))


@pytest.mark.parametrize("projection", [None, "3d"])
def test_surface_supports_2d_and_3d_axes(projection):
    ax, result = Figure().add_subplot(projection=projection), regression.run("iou", 50, steps=5)
    assert plot.surface(result, ax) is ax
    ax.figure.draw_without_rendering()
    displayed = ax.collections[0].get_array()
    assert displayed.mean() == pytest.approx(
        result.final.mean() / regression.CASES_PER_POINT, rel=0.1
    )


def make_simulation(mean_errors):
    centres = regression.run("l2", len(mean_errors), steps=1).centres
    final = np.multiply(mean_errors, regression.CASES_PER_POINT)
    return regression.Simulation(np.ones(2), centres, final)


def test_simulation_surfaces_share_a_logarithmic_scale():
    errors = {"iou": [1, 10], "giou": [0.1, 0.1], "diou": [0.001, 0.01]}
    figure = figures.simulation({name: make_simulation(x) for name, x in errors.items()})
    heat_maps = [ax.collections[0] for ax in figure.axes if ax.get_xlabel() == "Starting x"]
    positions = [x.norm(x.get_array()) for x in heat_maps]
    np.testing.assert_allclose(positions, [[0.75, 1], [0.5, 0.5], [0, 0.25]], atol=1e-12)


@pytest.mark.parametrize("errors", [[0, 0], [0, 1], [2, 2], [np.nan, 1], [np.nan, np.inf]])
def test_surface_accepts_zero_constant_and_non_finite_errors(ax, errors):
    plot.surface(make_simulation(errors), ax).figure.draw_without_rendering()
    norm = ax.collections[0].norm
    assert isinstance(norm, LogNorm)
    assert 0 < norm.vmin < norm.vmax < np.inf
    assert norm(0.0) == 0


def test_colours_are_unique_and_independent_of_order():
    names = ["l1", "l2", *map(str, BUILT_IN_MEASURES)]
    assert len(set(map(plot.colour, names))) == len(names)
    names += ["_custom", "$x$"]
    forward, backward = (
        plot.convergence(dict.fromkeys(order, (2, 1)), Figure().subplots())
        for order in (names, names[::-1])
    )
    assert [x.get_color() for x in forward.lines] == [x.get_color() for x in backward.lines][::-1]
    underscored, dollars = (x.get_text() for x in forward.get_legend().get_texts()[-2:])
    assert underscored.endswith("_custom loss")
    assert dollars == r"\$x\$ loss"


LONG_NAMED_MEASURE = ik.ciou.using(gate=0.123456)
ALL_MEASURES = [
    *(
        x
        for x in BUILT_IN_MEASURES
        if not _comparison.get_missing_parameters(x) and x is not ik.oks
    ),
    LONG_NAMED_MEASURE,
]
FIGURES = {
    "simulation": lambda: figures.simulation(
        {
            str(x): regression.run(x, 30, steps=10)
            for x in ("iou", "giou", "diou", "l2", LONG_NAMED_MEASURE)
        }
    ),
    "pair": lambda: figures.pair(*PAIRS["xywh"], "xywh", ALL_MEASURES),
    "pixels": lambda: figures.pair([-1234, 0, 2000, 900], [0, 7, 4321, 3000], "xyxy", [ik.iou]),
    "3d": lambda: figures.pair([0, 0, 0, 900, 700, 4], [-5, 1, 1, 5, 999, 9], "xyzxyz", [ik.iou]),
    "interval": lambda: figures.pair([-1e6, 5e5], [0, 1e6], "interval", [ik.iou]),
    "correlation": lambda: figures.correlation([ik.giou, LONG_NAMED_MEASURE], 100, 0),
    "distances": lambda: figures.distances([ik.iou, ik.giou, LONG_NAMED_MEASURE]),
    "scale": lambda: figures.scale(["l2", "iou", LONG_NAMED_MEASURE]),
    "landscape": lambda: figures.landscape(["iou", "giou", LONG_NAMED_MEASURE], (2, 2), (6, 4)),
    "strip": lambda: figures.strip(["giou", LONG_NAMED_MEASURE], ["gradient"], 40),
}


@pytest.mark.parametrize("name", mark_slow_except(FIGURES, "simulation", "pair"))
def test_text_does_not_overlap_or_exceed_the_figure(name, monkeypatch):
    figure, drawn, draw = FIGURES[name](), {}, Text.draw

    def record_extent(text, renderer):
        if text.get_visible() and text.get_text().strip():
            drawn[text] = text.get_window_extent(renderer)
        draw(text, renderer)

    monkeypatch.setattr(Text, "draw", record_extent)
    FigureCanvasAgg(figure).draw()
    assert len(drawn) > 10
    assert not [(a, b) for a, b in combinations(drawn, 2) if drawn[a].overlaps(drawn[b])]
    figure_bounds = figure.bbox.padded(1)
    assert not [x for x, box in drawn.items() if figure_bounds.count_contains(box.corners()) < 4]
    panels = [ax for ax in figure.axes if ax.axison and ax.get_label() != "<colorbar>"]
    assert all(ax.get_xlabel() and (ax.get_ylabel() or name == "strip") for ax in panels)
