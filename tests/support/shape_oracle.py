"""Shapes in every format, and their measures by Shapely or by exact clipping."""

import math
from fractions import Fraction
from itertools import combinations

import numpy as np

ROTATED = ["cxcywh_rad_cw", "cxcywh_rad_ccw", "cxcywh_deg_cw", "cxcywh_deg_ccw"]
RAD = ROTATED[0]
SHAPE_FORMATS = [RAD, "polygon", "interval", "xyzxyz", "cxcyczwhd_yaw"]
"""One format for each shape class other than the axis-aligned 2-D box."""


def get_measure_names(fmt):
    return ["iou", "giou", "diou", "ios", "iof"] + ["ciou"] * (fmt in ROTATED)


def make_star_polygons(count, vertices, seed):
    """Return star-shaped, mostly concave polygons of both windings."""
    rng = np.random.default_rng(seed)
    angles = (np.arange(vertices) + rng.uniform(0, 0.45, (count, vertices))) * 2 * np.pi / vertices
    angles = (angles + rng.uniform(0, 7, (count, 1))) * rng.choice([-1, 1], (count, 1))
    points = rng.uniform(1, 5, angles.shape) * np.exp(1j * angles)
    return np.stack([points.real, points.imag], -1) + rng.uniform(-4, 4, (count, 1, 2))


def make_random_shapes(count, seed, fmt):
    """Shapes of which most pairs overlap. The number of vertices depends on the seed."""
    if fmt == "polygon":
        return make_star_polygons(count, 5 + seed % 3, seed)
    rng = np.random.default_rng(seed)
    shape = count, 1 if fmt == "interval" else 3 if "z" in fmt else 2
    centre, sides = rng.uniform(-3, 3, shape), rng.uniform(0.5, 9, shape)
    if fmt in ("interval", "xyzxyz"):
        return np.hstack([centre - sides / 2, centre + sides / 2])
    angle = rng.uniform(-7, 7, (count, 1)) * (60 if "deg" in fmt else 1)
    return np.hstack([centre, sides] if fmt == "cxcyczwhd" else [centre, sides, angle])


def _compute_cos_sin(angle, fmt):
    angle = np.longdouble(float(angle)) * (-1 if "ccw" in fmt else 1)
    if "deg" in fmt:
        angle *= np.arctan(np.longdouble(1)) / 45
    return [Fraction(*x.as_integer_ratio()) for x in (np.cos(angle), np.sin(angle))]


def split_footprint_and_heights(shape, fmt):
    """Return any shape as its footprint's exact vertices and an interval of z."""
    if fmt == "polygon":
        return [(Fraction(float(x)), Fraction(float(y))) for x, y in shape], (0, 1)
    numbers = [Fraction(float(x)) for x in shape]
    if fmt == "interval":
        return [(0, 0), (1, 0), (1, 1), (0, 1)], numbers
    if fmt == "xyzxyz":
        x0, y0, z0, x1, y1, z1 = numbers
        return [(x0, y0), (x1, y0), (x1, y1), (x0, y1)], (z0, z1)
    if fmt in ROTATED:
        (x, y, w, h, _), heights = numbers, (0, 1)
    else:
        x, y, z, w, h, d = numbers[:6]
        heights = z - d / 2, z + d / 2
    cos, sin = (1, 0) if fmt == "cxcyczwhd" else _compute_cos_sin(shape[-1], fmt)
    local_corners = (-w / 2, -h / 2), (w / 2, -h / 2), (w / 2, h / 2), (-w / 2, h / 2)
    return [(x + u * cos - v * sin, y + u * sin + v * cos) for u, v in local_corners], heights


def _cross(o, p, q):
    return (p[0] - o[0]) * (q[1] - o[1]) - (p[1] - o[1]) * (q[0] - o[0])


def _get_edges(points):
    return zip(points, points[1:] + points[:1], strict=True)


def _compute_signed_area(points):
    return Fraction(sum(_cross(points[0], p, q) for p, q in _get_edges(points)), 2)


def _clip_polygon(points, convex):
    winding = 1 if _compute_signed_area(convex) > 0 else -1
    for start, end in _get_edges(convex):
        kept = []
        for p, q in _get_edges(points):
            p_side, q_side = (winding * _cross(start, end, x) for x in (p, q))
            kept += [p] * (p_side >= 0)
            if p_side * q_side < 0:
                t = Fraction(p_side, p_side - q_side)
                kept.append(tuple(x + t * (y - x) for x, y in zip(p, q, strict=True)))
        points = kept
    return points


def _find_hull(points):
    chains = [], []
    for chain, ordered in zip(chains, (sorted(points), sorted(points)[::-1]), strict=True):
        for point in ordered:
            while len(chain) > 1 and _cross(chain[-2], chain[-1], point) <= 0:
                chain.pop()
            chain.append(point)
    return chains[0][:-1] + chains[1][:-1]


def _compute_centroid(points):
    weights = [(p, q, _cross((0, 0), p, q)) for p, q in _get_edges(points)]
    return [
        sum((p[i] + q[i]) * w for p, q, w in weights) / 6 / _compute_signed_area(points)
        for i in (0, 1)
    ]


def measure_exactly(a, b):
    """Return the areas of a, b, their intersection and their hull, and both centroids."""
    fan = [[b[0], p, q] for p, q in _get_edges(b) if _cross(b[0], p, q)]
    intersection = sum(
        _compute_signed_area(_clip_polygon(a, t)) * (1 if _cross(*t) > 0 else -1) for t in fan
    )
    areas = (
        _compute_signed_area(a),
        _compute_signed_area(b),
        intersection,
        _compute_signed_area(_find_hull(a + b)),
    )
    return list(map(abs, areas)), _compute_centroid(a), _compute_centroid(b)


def measure_with_shapely(a, b):
    import shapely

    # From a vertex, because float64 corners would lose a small shape far from the origin.
    origin = a[0]
    a, b = (shapely.Polygon([(x - origin[0], y - origin[1]) for x, y in p]) for p in (a, b))
    hull = shapely.GeometryCollection([a, b]).convex_hull
    areas = a.area, b.area, a.intersection(b).area, hull.area
    return areas, a.centroid.coords[0], b.centroid.coords[0]


def _compute_aspect_angle(box):
    return math.atan2(max(box[2:4]), min(box[2:4]))


def compute_measures(a, b, fmt, measure_footprints=measure_exactly):
    """Every measure of two shapes of positive size, with CIoU's v and alpha."""
    (a_points, (a0, a1)), (b_points, (b0, b1)) = (
        split_footprint_and_heights(a, fmt),
        split_footprint_and_heights(b, fmt),
    )
    (a_area, b_area, intersection, hull), a_centre, b_centre = measure_footprints(
        a_points, b_points
    )
    points = a_points + b_points
    if fmt in ("xyzxyz", "cxcyczwhd"):  # the enclosure is a box
        points = [
            [reduction(axis) for axis in zip(*points, strict=True)] for reduction in (min, max)
        ]
        hull = (points[1][0] - points[0][0]) * (points[1][1] - points[0][1])
    height = max(a1, b1) - min(a0, b0)
    a_size, b_size, hull = a_area * (a1 - a0), b_area * (b1 - b0), hull * height
    intersection *= max(min(a1, b1) - max(a0, b0), 0)
    union = covered = a_size + b_size - intersection
    if fmt == "polygon":
        (a_hull, b_hull, hull_intersection, _), *_ = measure_footprints(
            _find_hull(a_points), _find_hull(b_points)
        )
        covered = a_hull + b_hull - hull_intersection

    def get_distance_squared(p, q):
        return (p[0] - q[0]) ** 2 + (p[1] - q[1]) ** 2

    distance = get_distance_squared(a_centre, b_centre) + ((a0 + a1 - b0 - b1) / 2) ** 2
    diameter = (
        0 if fmt == "interval" else max(get_distance_squared(*x) for x in combinations(points, 2))
    )
    diameter += 0 if fmt in ("polygon", *ROTATED) else height**2
    iou = intersection / union
    results = {
        "iou": iou,
        "giou": iou - (hull - covered) / hull,
        "diou": iou - distance / diameter,
        "ios": intersection / min(a_size, b_size),
        "iof": intersection / a_size,
    }
    if fmt in ROTATED:
        v = (2 / math.pi * (_compute_aspect_angle(a) - _compute_aspect_angle(b))) ** 2
        alpha = v and v / (float(1 - iou) + v)
        results |= {"v": v, "alpha": alpha, "ciou": results["diou"] - alpha * v}
    return {name: float(value) for name, value in results.items()}


def compute_values(a, b, fmt, measure_footprints=measure_exactly):
    results = [compute_measures(x, y, fmt, measure_footprints) for x, y in zip(a, b, strict=True)]
    return {name: np.array([x[name] for x in results]) for name in get_measure_names(fmt)}


def compute_finite_differences(a, b, fmt, step=1e-7):
    """Central differences of each measure in a and in b, with CIoU's alpha constant."""
    alpha, both = compute_measures(a, b, fmt).get("alpha"), np.concatenate([a, b])

    def evaluate_at(fields):
        results = compute_measures(fields[: len(a)], fields[len(a) :], fmt)
        if alpha is not None:
            results["ciou"] = results["diou"] - alpha * results["v"]
        return np.array([results[name] for name in get_measure_names(fmt)])

    perturbations = np.eye(both.size).reshape(-1, *both.shape) * step
    results = np.array(
        [
            evaluate_at(both + perturbation) - evaluate_at(both - perturbation)
            for perturbation in perturbations
        ]
    ) / (2 * step)
    return dict(zip(get_measure_names(fmt), results.T.reshape(-1, *both.shape), strict=True))


def _translate_boxes(boxes, along, normal):
    """Return rotated boxes translated in their local frames."""
    shift = (along + 1j * normal) * np.exp(1j * boxes[:, 4])
    return boxes + np.column_stack([shift.real, shift.imag, np.zeros((len(boxes), 3))])


def make_degenerate_rotated_pairs(count):
    """Return named sets of pairs on which clipping algorithms often fail."""
    a, b = (make_random_shapes(count, seed, RAD) for seed in (0, 1))
    rng = np.random.default_rng(2)
    w, h, noise = a[:, 2], a[:, 3], rng.normal(size=a.shape)
    thin = a * [1, 1, 1, 1e-3, 1]
    grid = rng.integers(1, 5, (2, count, 5)) * [1, 1, 2, 2, np.pi / 2]
    corner = np.column_stack([a[:, :4], np.zeros(count)])
    return {
        "random": (a, b),
        "identical": (a, a),
        "near-identical": (a, a + noise * 10 ** rng.uniform(-7.5, -2, (count, 1))),
        "rotated 90 degrees": (a, a[:, [0, 1, 3, 2, 4]] + [0, 0, 0, 0, np.pi / 2]),
        "rotated 180 degrees": (a, a + np.array([0, 0, 0, 0, np.pi])),
        "edge-sharing": (a, _translate_boxes(a, w * rng.uniform(-1, 1, count), 0)),
        "touching": (a, _translate_boxes(a, w, h * rng.choice([0, 0.5, 1], count))),
        "nested": (a, b * [0, 0, 0.03, 0.03, 1] + a * [1, 1, 0, 0, 0]),
        "nested in a corner": (
            corner,
            _translate_boxes(corner * [1, 1, 0.5, 0.5, 1], w / 4, h / 4),
        ),
        "on a grid": tuple(grid),
        "thin": (thin, _translate_boxes(thin, w / 3, h * 3e-4) + noise * [0, 0, 0, 0, 1e-4]),
        "thin and wide": (thin, b),
        "tiny": (a * [1e-12, 1e-12, 1e-12, 1e-12, 1], b * [1e-12, 1e-12, 1e-12, 1e-12, 1]),
        "huge": (a * [1e11, 1e11, 1e11, 1e11, 1], b * [1e11, 1e11, 1e11, 1e11, 1]),
        "far from the origin": (
            a + np.array([1e6, -3e6, 0, 0, 0]),
            b + np.array([1e6, -3e6, 0, 0, 0]),
        ),
        "far apart": (a, b + np.array([1e5, 2e5, 0, 0, 0])),
        "large angle": (a, b + np.array([0, 0, 0, 0, 1e6])),
    }


def make_extreme_rotated_pairs(count):
    """Pairs whose detail is finer than float32's error in their size."""
    a, rng = make_random_shapes(count, 3, RAD).astype("f4").astype("f8"), np.random.default_rng(4)
    very_thin = a * [0, 0, 1, 1e-7, 1]
    shifted = _translate_boxes(very_thin, a[:, 2] / 3, very_thin[:, 3] / 3)
    shifted[:, 4] += np.spacing(a[:, 4].astype("f4")) * rng.integers(-1, 2, count)
    huge = make_random_shapes(count, 5, RAD) * [0, 0, 1e6, 1e6, 1]
    huge = _translate_boxes(huge, huge[:, 2] / 2, huge[:, 3] * rng.choice([0.1, 0.5], count))
    return {
        "very thin": (very_thin, shifted),
        "very thin in a box": (very_thin, a * [0.1, 0.1, 1, 1, 0]),
        "tiny on the edge of huge": (a * [0, 0, 1, 1, 1], huge),
        "tiny in huge": (a * [1e-12, 1e-12, 1e-12, 1e-12, 1], a * [0, 0, 1e11, 1e11, 2]),
    }


def as_polygons(boxes):
    return np.array([split_footprint_and_heights(box, RAD)[0] for box in boxes], float)


def make_degenerate_polygon_pairs(count):
    a, b, rng = (
        make_star_polygons(count, 7, 0),
        make_star_polygons(count, 10, 1),
        np.random.default_rng(2),
    )
    l_shape = np.array([[0, 0], [4, 0], [4, 2], [2, 2], [2, 4], [0, 4]])
    l_shapes = l_shape * rng.choice([-1, 1], (2, count, 1, 2)) + rng.integers(
        -2, 3, (2, count, 1, 2)
    )
    quads = make_degenerate_rotated_pairs(count)
    return {
        "concave": (a, b),
        "identical": (a, a),
        "reordered": (a, np.roll(a, 2, 1)[:, ::-1]),
        "padded": (a[:, [0, 0, 1, 2, 3, 3, 3, 4, 5, 6, 0]], b[:, [*range(10), 9, 9]]),
        "near-identical": (
            a,
            a + rng.normal(size=a.shape) * 10 ** rng.uniform(-8, -2, (count, 1, 1)),
        ),
        "triangles": (make_star_polygons(count, 3, 3), b),
        "on a grid": tuple(l_shapes),
        "tiny": (a * 1e-12, b * 1e-12),
        "huge": (a * 1e11, b * 1e11),
        "thin": (a * [1, 1e-6], b * [1, 1e-6]),
        "far from the origin": (a + 1e5, b + 1e5),
        "far apart": (a, b + 1e5),
        **{
            f"{name} quadrilaterals": tuple(map(as_polygons, quads[name]))
            for name in (
                "rotated 90 degrees",
                "edge-sharing",
                "touching",
                "nested",
                "on a grid",
                "thin",
            )
        },
    }
