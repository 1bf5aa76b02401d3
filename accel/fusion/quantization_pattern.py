"""Recognises a float8 quantisation of a tensor `y` in an FX graph.

The pattern is `(y.float() / scale).clamp(-most, most).to(float8)`, where `most` is that float8
dtype's largest value. It may multiply by `1 / scale` instead of dividing. `y` may first pass
through "moves": operations such as reshapes, which rearrange values without changing them.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch.fx import Node

from ..tensors import dtypes, float8
from ..tensors.arguments import is_number
from . import nodes
from .nodes import CAST, DIV, MUL, aten, is_call, require, sole_user, value


class Quantization(NamedTuple):
    scale: Node | float
    #: All nodes of the pattern after `y`, in order. The last is the quantised result.
    steps: list[Node]
    #: The nodes among `steps` that only rearrange values.
    moves: list[Node]


def after(y: Node, may_move: Sequence[object]) -> Quantization:
    """Matches the quantisation that follows `y`, or raises NoMatch.

    `may_move` lists the operators, such as reshapes, that may come between them. `y` and each
    intermediate result must have only one user, because the rewrite removes them.
    """
    steps = [y]

    def follow_moves() -> None:
        while len(users := list(steps[-1].users)) == 1 and users[0].target in may_move:
            steps.append(users[0])

    follow_moves()
    if nodes.next_is(steps[-1], CAST):
        steps.append(sole_user(steps[-1], CAST))
        follow_moves()
    wide = value(steps[-1])
    require(wide.dtype is torch.float32)
    steps.append(sole_user(steps[-1], DIV + MUL))
    scale = _divisor(steps[-1], steps[-2])
    steps.append(lower := sole_user(steps[-1], [aten.clamp_min.default]))
    steps.append(upper := sole_user(lower, [aten.clamp_max.default]))
    steps.append(out := sole_user(upper, CAST))
    require(value(out).dtype in dtypes.FLOAT8 and value(out).ndim == wide.ndim)
    most = torch.finfo(value(out).dtype).max
    require((lower.args[1], upper.args[1]) == (-most, most))
    return Quantization(scale, steps[1:], [step for step in steps[1:] if step.target in may_move])


def _divisor(scaled: Node, values: Node) -> Node | float:
    """Returns the scale by which the node `scaled` divides `values`, or raises NoMatch.

    Accepts a division, or a multiplication by a reciprocal or a constant. The scale must be a
    number or a one-element float32 tensor.
    """
    scale: Any = nodes.other_operand(scaled, values)
    if is_call(scaled, DIV):
        require(scaled.args[0] is values)
    elif is_number(scale):
        require(scale > 0)
        scale = 1 / scale
    else:
        if is_call(scale, MUL) and scale.args[1] == 1:  # `1 / s` is traced as reciprocal(s) * 1
            scale = scale.args[0]
        require(is_call(scale, [aten.reciprocal.default]))
        scale = scale.args[0]
    if is_number(scale):
        require(float8.is_scale(scale))
        return float(scale)
    require(nodes.is_like(scale, value(values), [1] * value(scale).ndim))
    return scale  # type: ignore[no-any-return]
