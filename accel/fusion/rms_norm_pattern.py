"""Recognises the operations after an all-reduce that `all_reduce_rms_norm` can replace.

In order, the pattern is: any reshapes, an optional residual add, an RMSNorm, and an optional float8
quantisation. In Inductor's graph an RMSNorm is decomposed into `wide * rsqrt(mean(wide ** 2) + eps)
* weight`, where `wide` is its input in float32.
"""

import contextlib
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch.fx import Node

from ..tensors.arguments import is_number
from ..tensors.norm import DTYPES
from . import nodes, quantization_pattern
from .nodes import ADD, CAST, MUL, NoMatch, aten, is_call, require, sole_user, value


class Match(NamedTuple):
    """The nodes and constants of one occurrence of the pattern."""

    #: The all-reduce's result, after any reshapes.
    reduced: Node
    residual: Node | None
    #: The norm's input: `reduced + residual`, or `reduced` itself if there is no residual.
    total: Node
    weight: Node
    #: A node if the compiler has turned the number into a graph input, as with dynamic shapes.
    eps: float | Node
    #: Whether the normalised values are cast to the input's dtype before the weight is applied.
    rounds_first: bool
    #: The final result, quantised if there is a `scale`.
    out: Node
    #: The nodes that the fused call replaces, in order, from the add to `out`.
    replaced: list[Node]
    scale: Node | float | None = None
    #: The new shape if the norm's result is reshaped before it is quantised, and otherwise None.
    shape: Any = None


def matches(result: Node, quantizes: bool) -> Iterator[Match]:
    """Yields each match of the pattern that starts at `result`, an all-reduce's result.

    If `quantizes` is true, a match that includes the quantisation precedes the one without it.
    """
    reduced = result
    while nodes.next_is(reduced, nodes.RESHAPE):
        reduced = sole_user(reduced, nodes.RESHAPE)
    total, residual = reduced, None
    if nodes.next_is(reduced, ADD):
        total = sole_user(reduced, ADD)
        residual = total.args[total.args[0] is reduced]
        if residual is reduced or not nodes.is_like(residual, value(reduced), value(reduced).shape):
            return
    for wide in (total, *(user for user in total.users if is_call(user, CAST))):
        for square in [user for user in wide.users if _is_square_of(user, wide)]:
            try:
                found = _norm(reduced, residual, total, wide, square)
            except NoMatch:
                continue
            with contextlib.suppress(NoMatch):
                require(quantizes)
                yield _with_quantization(found)
            if value(found.out).dtype is value(total).dtype:
                yield found


def _is_square_of(node: Node, of: Node) -> bool:
    is_power = is_call(node, [aten.pow.Tensor_Scalar]) and node.args == (of, 2)
    return is_power or (is_call(node, MUL) and node.args == (of, of))


def _norm(reduced: Node, residual: Any, total: Node, wide: Node, square: Node) -> Match:
    """Matches the rest of an RMSNorm, from the node `square` onwards, or raises NoMatch.

    `total` is the norm's input, `wide` is that input in float32, and `square` is `wide ** 2`.
    """
    like = value(total)
    require(like.dtype in DTYPES and like.ndim and value(wide).dtype is torch.float32)
    mean = sole_user(square, [aten.mean.dim])
    require(mean.args[1:] in (([-1], True), ([like.ndim - 1], True)))
    shifted = sole_user(mean, ADD)
    eps = _epsilon(nodes.other_operand(shifted, mean))
    factor = sole_user(shifted, [aten.rsqrt.default])
    normed = sole_user(factor, MUL)
    require(nodes.other_operand(normed, factor) is wide)
    require(wide is total or set(wide.users) == {square, normed})

    steps = [normed]
    if rounds_first := nodes.next_is(normed, CAST):
        steps.append(sole_user(normed, CAST))
        require(value(steps[-1]).dtype is like.dtype)
    steps.append(sole_user(steps[-1], MUL))
    weight = nodes.other_operand(steps[-1], steps[-2])
    if is_call(weight, CAST) and not rounds_first and value(weight).dtype is torch.float32:
        weight = weight.args[0] if like.dtype is not torch.float32 else weight
    require(nodes.is_like(weight, like, like.shape[-1:]))
    # Some versions of torch drop this cast if a quantisation casts straight back to float32.
    if value(steps[-1]).dtype is not like.dtype and nodes.next_is(steps[-1], CAST):
        steps.append(sole_user(steps[-1], CAST))
        require(value(steps[-1]).dtype is like.dtype)

    first = [node for node in dict.fromkeys((total, wide)) if node is not reduced]
    replaced = [*first, square, mean, shifted, factor, *steps]
    return Match(reduced, residual, total, weight, eps, rounds_first, steps[-1], replaced)


def _epsilon(given: Any) -> float | Node:
    """Returns the norm's epsilon as a number or a CPU scalar's node, or raises NoMatch."""
    if is_number(given):
        require(0 <= given < math.inf)
        return float(given)
    while is_call(given, CAST) and value(given).dtype is torch.float32:
        given = given.args[0]
    found = value(given)
    require(found.is_cpu and found.ndim == 0 and found.is_floating_point())
    return given  # type: ignore[no-any-return]


def _with_quantization(norm: Match) -> Match:
    """Extends a match with the quantisation that follows the norm, or raises NoMatch."""
    scale, steps, moves = quantization_pattern.after(norm.out, nodes.RESHAPE)
    shape = moves[-1].args[1] if moves else None
    return norm._replace(out=steps[-1], scale=scale, shape=shape, replaced=[*norm.replaced, *steps])
