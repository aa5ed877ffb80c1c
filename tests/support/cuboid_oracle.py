"""Freely rotated boxes, as centre, sides and an xyzw quaternion, and their exact intersection."""

from fractions import Fraction
from itertools import product

import numpy as np
from scipy.spatial.transform import Rotation

XYZW = "cxcyczwhd_xyzw"
ORIENTED = ["cxcyczwhd_wxyz", XYZW, "cxcyczwhd_matrix", "corners3d"]
_CORNERS = [[0, 0, 0], [1, 0, 0], [1, 1, 0], [0, 1, 0], [0, 0, 1], [1, 0, 1], [1, 1, 1], [0, 1, 1]]


def make_oriented_boxes(count, seed, extent=1.0):
    """By default most pairs overlap."""
    rng = np.random.default_rng(seed)
    centres, sides = rng.uniform(-extent, extent, (count, 3)), rng.uniform(1, 5, (count, 3))
    return np.hstack([centres, sides, rng.normal(size=(count, 4))])


def encode_boxes(boxes, fmt):
    """Convert from `XYZW` with SciPy's rotations."""
    matrices = Rotation.from_quat(boxes[:, 6:]).as_matrix()
    if fmt == "corners3d":
        local = (np.array(_CORNERS) - 0.5) * boxes[:, None, 3:6]
        return boxes[:, None, :3] + local @ matrices.mT
    if fmt == "cxcyczwhd_matrix":
        return np.hstack([boxes[:, :6], matrices.reshape(-1, 9)])
    return boxes if fmt == XYZW else boxes[:, [0, 1, 2, 3, 4, 5, 9, 6, 7, 8]]


def _list_faces(box):
    """Return each face's outward normal, and its vertices counter-clockwise about that."""
    fields = np.array([Fraction(float(x)) for x in box])
    centre, sides, vector, w = fields[:3], fields[3:6], fields[6:9], fields[9]
    identity, scale = np.eye(3, dtype=object), 2 / (fields[6:] @ fields[6:])
    axes = [x + scale * np.cross(vector, np.cross(vector, x) + w * x) for x in identity]
    faces = []
    for k, direction in product(range(3), (-1, 1)):
        normal, u, v = (axes[i] * sides[i] / 2 for i in (k, k - 2, k - 1))
        offsets = [u + v, v - u, -u - v, u - v][::direction]
        faces.append((direction * axes[k], [centre + direction * normal + x for x in offsets]))
    return faces


def _clip_face(vertices, normal, offset):
    distances, result = [normal @ x - offset for x in vertices], []
    for i, (end, distance) in enumerate(zip(vertices, distances, strict=True)):
        if distance * distances[i - 1] < 0:
            result.append(end + (vertices[i - 1] - end) * distance / (distance - distances[i - 1]))
        if distance <= 0:
            result.append(end)
    return result


def compute_exact_intersection(a, b):
    """Clip each box's faces by the other's planes in rational arithmetic, and sum tetrahedra."""
    boxes, volume = (_list_faces(a), _list_faces(b)), Fraction()
    for i in 0, 1:
        for normal, vertices in boxes[i]:
            for other_normal, (point, *_) in boxes[1 - i]:
                offset, cosine = other_normal @ point, other_normal @ normal
                is_coplanar = (
                    abs(cosine) == 1 and len(vertices) and other_normal @ vertices[0] == offset
                )
                if is_coplanar and cosine < 0:
                    return 0.0
                # A face that both boxes share counts once.
                vertices = [] if is_coplanar and i else _clip_face(vertices, other_normal, offset)
            for k in range(2, len(vertices)):
                volume += vertices[0] @ np.cross(vertices[k - 1], vertices[k]) / 6
    return float(volume)


def _translate_boxes(boxes, fractions):
    """Move each box along its own axes, by fractions of its sides."""
    result = boxes.copy()
    result[:, :3] += Rotation.from_quat(boxes[:, 6:]).apply(fractions * boxes[:, 3:6])
    return result


def _rotate_boxes(boxes, rotation_vectors):
    """Rotate each box about its own axes."""
    rotations = Rotation.from_quat(boxes[:, 6:]) * Rotation.from_rotvec(rotation_vectors)
    return np.hstack([boxes[:, :6], rotations.as_quat()])


def make_pair_families(count):
    """Return pairs of arrays of boxes, by the name of their degeneracy."""
    rng = np.random.default_rng(0)
    a, b = make_oriented_boxes(count, 1), make_oriented_boxes(count, 2)
    noise, shifts = rng.normal(size=(count, 10)), rng.uniform(-0.6, 0.6, (count, 3))
    scale_sides = lambda boxes, factors: boxes * np.r_[1, 1, 1, factors, 1, 1, 1, 1]  # noqa: E731
    grids = rng.integers([0] * 3 + [1] * 3 + [-1] * 4, [3] * 3 + [5] * 3 + [2] * 4, (2, count, 10))
    grids[..., 9] |= ~grids[..., 6:].any(-1)
    plates, needles = (scale_sides(a, x) for x in ([1, 1e-3, 1], [1e-3, 1e-3, 1]))
    on_face = np.hstack(
        [_translate_boxes(a, shifts * [0, 0.5, 0.5] + [0.5, 0, 0])[:, :3], b[:, 3:]]
    )
    far = np.r_[40_000, -40_000, 40_000, np.zeros(7)]
    return {
        "random": (a, b),
        "integer grid": tuple(grids.astype(float)),
        "coplanar faces": (
            a,
            _rotate_boxes(_translate_boxes(a, shifts * [1, 1, 0]), noise[:, :3] * [0, 0, 1]),
        ),
        "shared edges": (a, _translate_boxes(a, shifts * [1, 0, 0])),
        "touching faces": (a, _translate_boxes(a, shifts * [1, 1, 0] + [0, 0, 1])),
        "touching edges": (a, _translate_boxes(a, shifts * [1, 0, 0] + [0, 1, 1])),
        "quarter turns": (
            a,
            _rotate_boxes(a[:, [0, 1, 2, 4, 3, 5, 6, 7, 8, 9]], [0, 0, np.pi / 2]),
        ),
        "identical to 1e-3": (a, a + 1e-3 * noise),
        "identical to 1e-6": (a, a + 1e-6 * noise),
        "identical to 1e-12": (a, a + 1e-12 * noise),
        "nearly identical plates": (plates, plates + 1e-4 * noise),
        "nearly identical needles": (needles, needles + 1e-4 * noise),
        "a needle through a plate": (needles, scale_sides(b, [1e-3, 1, 1])),
        "nested": (a, scale_sides(np.hstack([a[:, :3], b[:, 3:]]), [0.1] * 3)),
        "a tiny box across a face": (a, scale_sides(on_face, [1e-3] * 3)),
        "far from the origin": (a + far, b + far),
    }
