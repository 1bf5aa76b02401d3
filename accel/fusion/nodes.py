"""Reads and writes the nodes of Inductor's graphs."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import statically_known_true

from ..base import torch_internals

aten = torch.ops.aten

CAST = (torch.ops.prims.convert_element_type.default,)
ADD = aten.add.Tensor, aten.add.Scalar
MUL = aten.mul.Tensor, aten.mul.Scalar
DIV = aten.div.Tensor, aten.div.Scalar
RESHAPE = aten.reshape.default, aten.view.default


class NoMatch(Exception):
    pass


def require(condition: object) -> None:
    if not condition:
        raise NoMatch


def is_call(node: Any, targets: Sequence[object]) -> bool:
    """With no keyword, such as `alpha`, to change its meaning."""
    return isinstance(node, Node) and node.target in targets and not node.kwargs


def sole_user(node: Node, targets: Sequence[object]) -> Node:
    require(next_is(node, targets))
    return next(iter(node.users))


def next_is(node: Node, targets: Sequence[object]) -> bool:
    return len(node.users) == 1 and is_call(next(iter(node.users)), targets)


def other_operand(node: Node, known: Node) -> Any:
    left, right = node.args
    require((left is known) != (right is known))
    return right if left is known else left


def value(node: Any) -> Tensor:
    """A stand-in with the result's shape, dtype and device."""
    require(isinstance(node, Node) and isinstance(found := node.meta.get("val"), Tensor))
    return found  # type: ignore[return-value]


def is_like(node: Any, like: Tensor, shape: Sequence[int]) -> bool:
    found = node.meta.get("val") if isinstance(node, Node) else None
    if not isinstance(found, Tensor) or (found.dtype, found.device) != (like.dtype, like.device):
        return False
    pairs = zip(found.shape, shape, strict=True)
    return found.ndim == len(shape) and all(statically_known_true(a == b) for a, b in pairs)


class Writer:
    """Adds nodes to a graph, one after the other."""

    def __init__(self, after: Node) -> None:
        self.last = after

    def add(self, target: Any, *arguments: Any, result: Any = None, **options: Any) -> Node:
        graph = self.last.graph
        with graph.inserting_after(self.last):
            self.last = graph.call_function(target, arguments, options)
        self.last.meta["val"] = result
        return self.last

    def as_tensor(self, scale: Node | float | None, like: Tensor) -> Node | None:
        if not isinstance(scale, float):
            return scale
        with torch_internals.mode_of(like):
            one = like.new_empty((), dtype=torch.float32)
        return self.add(
            aten.full.default, [], scale, result=one, dtype=one.dtype, device=one.device
        )
