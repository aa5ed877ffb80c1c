"""The Measure class: the public calls on a formula."""

from collections.abc import Callable
from functools import partial
from typing import Any, Literal, Self, cast, overload

from ioukit._backends import get_backend
from ioukit._backends.numpy import write_pairwise
from ioukit._backends.pairwise import compute_pairwise
from ioukit._backends.protocol import PlanKind
from ioukit._geometry.formats import AnyFormatName, Format, FormatName, get_format
from ioukit._geometry.shape import Shape
from ioukit._graph.scalar import Scalar
from ioukit._measure import masks, matching, validation
from ioukit._measure.calls import (
    compute_reduced_loss,
    prepare_loss_operands,
    prepare_pair,
    run_loss_plan,
)
from ioukit._measure.debugging import trace_with_numbers
from ioukit._measure.definition import Definition
from ioukit._measure.direction import check_direction
from ioukit._measure.parameters import Values, format_parameters
from ioukit._measure.plans import PlanCache
from ioukit._measure.programs import Formula, get_gradient_program, get_pair_program
from ioukit._utils.typing import Array, ArrayLike, Result, Shapes, ShapesLike

Mode = Literal["linear", "square", "log"]
Reduction = Literal["mean", "sum", "none"]


class Measure:
    """A measure of the overlap of two shapes, such as `ik.giou`.

    NumPy arrays or lists give NumPy arrays. Tensors give tensors on the same device, and are
    differentiable in both arguments. The methods' docstrings give array shapes for boxes, whose
    last axis has 4 fields. Other formats have their own field count, and a polygon is (K, 2).
    A mask is (H, W) in the format "mask", and a COCO run-length dict in "rle".
    """

    _base: "Measure | None" = None
    """The measure that a modifier was applied to."""

    def __init__(
        self, definition: Definition, values: Values | None = None, origin: "Measure | None" = None
    ) -> None:
        """`origin` is the decorated measure, if `using` derived this one from it."""
        values = definition.signature.defaults if values is None else values
        self._definition = definition
        self._values = values
        self._origin = origin
        self._flat_values = flat = definition.signature.flatten_values(values)
        parameter_count = definition.signature.min_count if flat is None else len(flat)
        self._variant = definition.signature.can_inline(values), parameter_count
        get_version = partial(definition.get_formula, *self._variant)
        self._static_formula = get_version() if definition.built_in else None
        self._plans = PlanCache(None if definition.built_in else get_version)
        self.__doc__ = definition.docstring
        self.__module__ = definition.module

    @property
    def name(self) -> str:
        """The measure's name, such as "giou" or "inner_ciou"."""
        return self._definition.name

    @property
    def parameters(self) -> Values:
        """The values that `using` can set. A required one is None until it is set."""
        return dict(self._values)

    @property
    def __func__(self) -> Callable[..., Scalar]:
        """The decorated function. Pickles of a measure in `__main__` refer to it by this name."""
        return self._definition.function

    @property
    def _formula(self) -> Formula:
        formula = self._static_formula
        return self._definition.get_formula(*self._variant) if formula is None else formula

    @property
    def _parameters(self) -> tuple[float, ...]:
        """The parameters as kernels take them."""
        if self._flat_values is None:
            raise self._make_missing_error()
        return self._flat_values

    def _make_missing_error(self) -> ValueError:
        return self._definition.signature.make_missing_error(self._values)

    def _check_loss(self, fmt: Format, mode: str) -> None:
        """Raise unless minimizing the loss in this mode moves shapes toward their targets."""
        formula = self._formula
        formula.check_mode(mode)
        if not self._definition.built_in:
            check_direction(formula, self._parameters, fmt)

    def using(self, **parameters: Any) -> "Measure":
        """Return this measure with parameters set. Kernels take them at run time.

        Args:
            **parameters: A number, or a tuple of numbers, for any name in `parameters`.

        Returns:
            A new measure. This one is unchanged.

        >>> ik.ciou.using(gate=0.5)
        ciou.using(gate=0.5)
        """
        values = self._definition.signature.update_values(self._values, parameters)
        return Measure(self._definition, values, self if self._origin is None else self._origin)

    @overload
    def __call__(self, a: Shape, b: Shape) -> Scalar: ...
    @overload
    def __call__(self, a: Shapes[Result], b: ShapesLike, *, fmt: AnyFormatName = ...) -> Result: ...
    def __call__(self, a: Any, b: Any, *, fmt: AnyFormatName = "xyxy") -> Any:
        """Compute the measure of each pair, with broadcasting.

        Args:
            a: Boxes, (..., 4).
            b: Boxes, (..., 4), whose leading axes broadcast with those of `a`.
            fmt: The format of both arguments.

        Returns:
            The value of each pair, (...).

        >>> ik.iou([[0, 0, 2, 2], [0, 0, 4, 2]], [0, 0, 2, 2])
        array([1. , 0.5])
        """
        if (plan := self._plans.find(("call", fmt), a)) and (result := plan(a, b)) is not None:
            return result
        if isinstance(a, Shape):  # inside another formula
            return self._formula.compute_value(a, b, self._parameters)
        shape_format = get_format(fmt, shapes=a)
        if shape_format.is_mask:
            return masks.compute_elements(self._formula, self._parameters, a, b, shape_format)
        arguments = a, b
        backend, a, b, dtype = prepare_pair(a, b, "a", "b", shape_format)
        hint = ". For all pairs, use .pairwise(a, b)"
        ndim = shape_format.element_ndim
        shape = validation.get_paired_shape(a, b, "a and b", ndim, ndim, hint)
        program = get_pair_program(self._formula.key, shape_format.name)
        self._plans.add_for_pair(
            ("call", fmt), "elementwise", program, arguments, (a, b), self._parameters
        )
        result = backend.compute_elementwise(program, (a, b), self._parameters, shape)
        return backend.cast(result, dtype)

    def pairwise(
        self,
        a: Shapes[Result],
        b: ShapesLike,
        *,
        fmt: AnyFormatName = "xyxy",
        out: Array | None = None,
    ) -> Result:
        """Compute the matrix of every a against every b.

        Args:
            a: Boxes, (..., N, 4).
            b: Boxes, (..., M, 4). The batch axes broadcast.
            fmt: The format of both arguments.
            out: For NumPy inputs, an array with the result's shape and dtype to write into.

        Returns:
            The value of each pair, (..., N, M).

        >>> ik.iou.pairwise([[0, 0, 2, 2], [0, 0, 4, 2]], [[0, 0, 2, 2], [2, 0, 4, 2]])
        array([[1. , 0. ],
               [0.5, 0.5]])
        """
        plan = self._plans.find(fmt, a) if out is None else None
        if plan and (result := plan(a, b)) is not None:
            return result
        shape_format = get_format(fmt, ".pairwise", (a, b))
        if shape_format.is_mask:
            return masks.compute_pairwise(self._formula, self._parameters, a, b, shape_format, out)
        arguments = a, b
        backend, a, b, dtype = prepare_pair(a, b, "a", "b", shape_format)
        # Promoted operands may match a plan. Only the general path writes a narrower result.
        is_planned = out is None and a.dtype == dtype
        if is_planned and (result := self._plans.run(fmt, (a, b))) is not None:
            return result
        program = get_pair_program(self._formula.key, shape_format.name)
        get_shape = partial(validation.get_matrix_shape, a, b, shape_format)
        if out is not None:
            validation.check_output(out, a, get_shape(), dtype)
            return cast("Result", write_pairwise(program, a, b, self._parameters, out))
        self._plans.add_for_pair(fmt, "matrix", program, arguments, (a, b), self._parameters)
        result = compute_pairwise(backend, program, a, b, self._parameters, dtype, get_shape)
        return backend.cast(result, dtype)

    def best(
        self,
        a: Shapes[Result],
        b: ShapesLike,
        *,
        fmt: AnyFormatName = "xyxy",
        valid: ArrayLike | None = None,
    ) -> tuple[Result, Result]:
        """Find each a's best match in b, without allocating the matrix.

        NaN is skipped, and equal values give the lower index.

        Args:
            a: Boxes, (..., N, 4).
            b: Boxes, (..., M, 4). The batch axes broadcast.
            fmt: The format of both arguments.
            valid: A Boolean mask over `b`, (..., M), which is False for padding.

        Returns:
            The highest values, (..., N), and their indices in `b`, (..., N). With no candidate,
            the value is -inf and the index is -1.

        >>> ik.iou.best([[0, 0, 2, 2], [2, 0, 4, 2]], [[0, 0, 4, 2], [0, 0, 2, 2]])
        (array([1. , 0.5]), array([1, 0]))
        """
        result: tuple[Any, Any] | None
        if valid is None and (result := self._plans.run(("best", fmt), (a, b))):
            return result
        arguments = a, b, get_format(fmt, ".best", (a, b)), valid
        return matching.find_best(self._formula, self._parameters, *arguments, self._plans)

    def topk(
        self,
        a: Shapes[Result],
        b: ShapesLike,
        k: int,
        *,
        fmt: AnyFormatName = "xyxy",
        valid: ArrayLike | None = None,
    ) -> tuple[Result, Result]:
        """Find each a's k best matches in b, without allocating the matrix.

        NaN is skipped, and equal values give the lower index first.

        Args:
            a: Boxes, (..., N, 4).
            b: Boxes, (..., M, 4). The batch axes broadcast.
            k: The number of matches for each a. It may exceed M.
            fmt: The format of both arguments.
            valid: A Boolean mask over `b`, (..., M), which is False for padding.

        Returns:
            The values in descending order, (..., N, k), and their indices in `b`, (..., N, k).
            After the last candidate, the value is -inf and the index is -1.

        >>> ik.iou.topk([[0, 0, 2, 2]], [[0, 0, 4, 2], [5, 5, 6, 6], [0, 0, 2, 2]], 2)
        (array([[1. , 0.5]]), array([[2, 0]]))
        """
        shape_format = get_format(fmt, ".topk", (a, b))
        return matching.find_top_k(self._formula, self._parameters, a, b, shape_format, k, valid)

    def pairs(
        self,
        a: Shapes[Result],
        b: ShapesLike,
        above: float = 0.0,
        *,
        groups: tuple[ArrayLike, ArrayLike] | None = None,
        fmt: AnyFormatName = "xyxy",
    ) -> tuple[Result, Result, Result]:
        """Find the pairs whose value exceeds a threshold, without allocating the matrix.

        Args:
            a: Boxes, (N, 4).
            b: Boxes, (M, 4).
            above: The exclusive threshold.
            groups: The labels of `a` and of `b`, as numbers or strings. Only boxes with equal
                labels are paired.
            fmt: The format of both arguments.

        Returns:
            The indices in `a`, the indices in `b` and the values, each (K,), sorted by the
            first index and then the second.

        >>> ik.iou.pairs([[0, 0, 2, 2], [2, 0, 4, 2]], [[0, 0, 4, 2], [0, 0, 2, 2]], above=0.4)
        (array([0, 0, 1]), array([0, 1, 0]), array([0.5, 1. , 0.5]))
        """
        shape_format = get_format(fmt, ".pairs", (a, b))
        return matching.find_pairs(
            self._formula, self._parameters, a, b, shape_format, above, groups
        )

    def loss(
        self,
        pred: Shapes[Result],
        target: ShapesLike,
        *,
        fmt: AnyFormatName = "xyxy",
        mode: Mode = "linear",
        weight: ArrayLike | None = None,
        reduction: Reduction = "mean",
        normalizer: ArrayLike | None = None,
    ) -> Result:
        """Compute the loss of predictions against targets.

        Args:
            pred: Predicted boxes, (..., 4).
            target: Target boxes, (..., 4), with as many axes as `pred`. The axes broadcast.
            fmt: The format of both arguments.
            mode: "linear" is 1 - m, "square" is 1 - m² and "log" is -ln max(m, 1e-6). For the
                last two, a measure that can be negative is first rescaled to run from 0 to 1.
            weight: A number or an array that broadcasts to (...), which multiplies each pair's
                loss. Weight 0 gives loss and gradient 0, even for NaN.
            reduction: "mean" divides the sum by the number of pairs; or "sum", or "none".
            normalizer: A number or 0-d tensor that divides the sum instead.

        Returns:
            A scalar, or with reduction "none" the loss of each pair, (...).

        >>> ik.giou.loss([[0, 0, 1, 1], [1, 1, 2, 2]], [[1, 1, 2, 2], [1, 1, 2, 2]])
        np.float64(0.75)
        """
        options = fmt, mode, reduction, weight is None
        if plan := self._plans.find(options, pred):
            result = run_loss_plan(plan, pred, target, weight, reduction, normalizer)
            if result is not None:
                return result
        shape_format, formula = get_format(fmt, shapes=pred), self._formula
        self._check_loss(shape_format, mode)
        validation.check_reduction(reduction, normalizer)
        if shape_format.is_mask:
            arguments = pred, target, shape_format, mode, weight, reduction, normalizer
            return masks.compute_loss(formula, self._parameters, *arguments)
        backend, operands, shape, dtype = prepare_loss_operands(pred, target, weight, shape_format)
        program = get_pair_program(formula.key, shape_format.name, mode, weight is not None)
        kind: PlanKind = "elementwise" if reduction == "none" else "sum"
        self._plans.add(options, kind, program, operands, self._parameters)
        result = compute_reduced_loss(
            backend, program, operands, self._parameters, shape, reduction, normalizer
        )
        return backend.cast(result, dtype)

    def gradient(
        self,
        pred: Shapes[Result],
        target: ArrayLike,
        *,
        fmt: FormatName = "xyxy",
        mode: Mode = "linear",
    ) -> Result:
        """Compute the gradient of each pair's loss with respect to `pred`, without autograd.

        Args:
            pred: Predicted boxes, (..., 4).
            target: Target boxes, (..., 4), with as many axes as `pred`. The axes broadcast.
            fmt: The format of both arguments.
            mode: The form of the loss, as in `loss`.

        Returns:
            The gradient of each pair, (..., 4).

        >>> ik.iou.gradient([0, 0, 2, 2], [0, 0, 4, 2])
        array([ 0.0625,  0.0625, -0.25  , -0.0625])
        """
        options = "gradient", fmt, mode
        backend, plan = get_backend(pred), self._plans.find(options, pred)
        if plan:
            target = backend.detach(backend.as_array(target, "target", pred))
            if (result := plan(backend.detach(pred), target)) is not None:
                return result
        shape_format = get_format(fmt, ".gradient", pred)
        self._check_loss(shape_format, mode)
        detached = backend.detach(backend.as_array(pred, "pred"))
        backend, pred, target, dtype = prepare_pair(
            detached, target, "pred", "target", shape_format
        )
        shape = validation.get_loss_shape(pred, target, shape_format.element_ndim)
        program = get_gradient_program(self._formula.key, shape_format.name, mode)
        operands = pred, backend.detach(target)
        self._plans.add(options, "elementwise", program, operands, self._parameters)
        result = backend.compute_elementwise(program, operands, self._parameters, shape)
        if detached.ndim > pred.ndim:  # validation flattened each shape
            result = result.reshape(*shape, *shape_format.encoded_shape)
        return backend.cast(result, detached.dtype if backend.is_float(detached) else dtype)

    def debug_pair(self, a: Any, b: Any, fmt: AnyFormatName = "xyxy") -> Any:
        """Run the formula once on one pair, so that `print` and `pdb` show its values as numbers.

        Args:
            a: One box, (4,).
            b: One box, (4,).
            fmt: The format of both arguments.

        Returns:
            The pair's value.

        >>> ik.iou.debug_pair([0, 0, 2, 2], [0, 0, 4, 2])
        np.float64(0.5)
        """
        return trace_with_numbers(self, lambda definition: Measure(definition)(a, b, fmt=fmt))

    def __repr__(self) -> str:
        overrides = format_parameters(self._definition.signature.get_overrides(self._values))
        return f"{self.name}.using({overrides})" if overrides else self.name

    def __deepcopy__(self, _: object = None) -> Self:
        return self  # immutable

    __copy__ = __deepcopy__
