"""Reverse-mode automatic differentiation."""

from ioukit._graph.derivatives import DERIVATIVES
from ioukit._graph.lists import broadcast_like, reduce_sum
from ioukit._graph.operations import Op
from ioukit._graph.program import Program, Record, cache_per_program, sort_topologically, trace
from ioukit._graph.scalar import ZERO, Scalar


def differentiate(outputs: Record, upstream: Record, inputs: Record) -> list[Scalar]:
    """Return the derivative of sum(outputs * upstream) in each input, with `upstream` constant."""
    grads: dict[Scalar, Scalar] = {}
    for output, seed in zip(outputs, upstream, strict=True):
        grads[output] = grads.get(output, ZERO) + seed
    for node in reversed(sort_topologically(outputs)):
        if node.op not in DERIVATIVES or node not in grads:
            continue
        arg_grads = DERIVATIVES[node.op](grads[node], node, *node.args)
        for arg, grad in zip(node.args, arg_grads, strict=True):
            if grad is None:
                continue
            if node.outer and not arg.outer and node.op != Op.PACK:  # broadcast over a list
                grad = reduce_sum(broadcast_like(grad, node))
            grads[arg] = grads.get(arg, ZERO) + grad
    return [broadcast_like(grads.get(node, ZERO), node) for node in inputs]


@cache_per_program
def get_backward_program(
    program: Program, needs_grad: tuple[bool, ...], with_value: bool = False
) -> Program:
    """Return the program for the gradients of a one-output program, in the selected inputs.

    It takes the upstream gradient as one more input. `with_value` adds the value as a last output.
    """

    def compute_gradients(inputs: list[Record], parameters: Record) -> list[Record]:
        *operands, upstream = inputs
        (value,) = program(operands, parameters)
        gradients: list[Record] = [
            differentiate(value, upstream, operand)
            for operand, is_selected in zip(operands, needs_grad, strict=True)
            if is_selected
        ]
        return [*gradients, value] if with_value else gradients

    return trace(
        compute_gradients, program.field_counts, program.parameter_count, program.list_inputs
    )
