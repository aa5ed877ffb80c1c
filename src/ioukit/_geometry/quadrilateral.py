"""Reorder a self-intersecting quadrilateral into the simple quadrilateral on the same corners."""

from ioukit._geometry.edges import Points
from ioukit._graph.lists import materialize, reduce_min, reduce_sum, roll_left, roll_right
from ioukit._graph.scalar import LARGEST, Scalar, sign, upcast, where, zero_if


def is_same_point(a: Points, b: Points) -> Scalar:
    return (a[0] == b[0]) & (a[1] == b[1])


def uncross_quadrilateral(x: Scalar, y: Scalar) -> Points:
    """Return the vertices in float64, with two corners swapped if the swap removes a crossing.

    A quadrilateral has four vertices after dropping consecutive repeats. In the cycle p, q, r, s,
    swapping p with s uncrosses the edges pq and rs, and swapping p with q uncrosses qr and sp.
    """
    vertices = x, y = materialize(upcast(x)), materialize(upcast(y))
    successors = roll_left(x), roll_left(y)
    is_edge = ~is_same_point(vertices, successors)
    is_quadrilateral = reduce_sum(where(is_edge, upcast(1), 0)) == 4

    def select_point(points: Points, is_selected: Scalar) -> Points:
        """Gather from the one selected edge, as a sum, which is exact and differentiable."""
        return (
            reduce_sum(where(is_edge & is_selected, points[0], 0)),
            reduce_sum(where(is_edge & is_selected, points[1], 0)),
        )

    # Lists have no indices, so the cycle starts at the lexicographically smallest vertex.
    min_x = reduce_min(x)
    first = min_x, reduce_min(where(x == min_x, y, LARGEST))
    is_first = is_same_point(vertices, first)
    p, q = select_point(vertices, is_first), select_point(successors, is_first)
    s = select_point(vertices, is_same_point(successors, first))
    r = select_point(successors, is_same_point(vertices, q))

    # Two opposite edges cross if the orientation changes sign along both.
    at_p, at_q, at_r, at_s = map(_get_orientation, (s, p, q, r), (p, q, r, s), (q, r, s, p))
    pq_crosses = is_quadrilateral & (at_p * at_q < 0) & (at_r * at_s < 0)
    qr_crosses = is_quadrilateral & (at_q * at_r < 0) & (at_s * at_p < 0)

    # At most two corners of a crossed quadrilateral have the same orientation. This cheap test
    # lets kernels skip all of the above for other polygons.
    orientations = _get_orientation((roll_right(x), roll_right(y)), vertices, successors)
    is_skipped = abs(reduce_sum(orientations)) > 2
    crossing = zero_if(is_skipped, where(pq_crosses, 1, where(qr_crosses, -1, 0)))
    is_crossed = crossing != 0
    p = zero_if(~is_crossed, p[0]), zero_if(~is_crossed, p[1])
    swapped_x, swapped_y = (zero_if(~is_crossed, where(crossing > 0, s[i], q[i])) for i in (0, 1))
    swapped = swapped_x, swapped_y
    is_p, is_swapped = (is_crossed & is_same_point(vertices, point) for point in (p, swapped))
    x, y = (
        materialize(where(is_p, swapped[i], where(is_swapped, p[i], vertices[i]))) for i in (0, 1)
    )
    return x, y


def _get_orientation(previous: Points, corner: Points, following: Points) -> Scalar:
    ux, uy = corner[0] - previous[0], corner[1] - previous[1]
    vx, vy = following[0] - corner[0], following[1] - corner[1]
    return sign(ux * vy - uy * vx)
