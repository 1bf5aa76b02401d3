"""Defines the sequence-parallel matmuls and their backwards as operators for torch.compile.

Only traced code imports this module. An operator's argument cannot be a process group, so each
takes the group's name and size instead.
"""

import itertools
from collections.abc import Sequence
from typing import Any, cast

import torch
from torch import Tensor

from ..collectives import traced
from ..comm.communicator import Communicator, communicator_for
from . import checks, schedules

_LISTS = (list, tuple)  # torch 2.9 cannot trace a union

# Functions that torch.compile traces.


def can_compile(x: Any, ws: Any, fuse: object, group: Any) -> bool:
    """Returns whether the call can be traced: its group has a name and its arguments look valid.

    If not, the caller breaks the graph, and the call runs or raises as it does in eager mode.
    """
    if not traced.has_name(group):
        return False
    if not isinstance(ws, _LISTS) or not isinstance(fuse, bool) or not isinstance(x, Tensor):
        return False
    return len(ws) > 0 and x.ndim > 1 and all(isinstance(w, Tensor) and w.ndim == 2 for w in ws)


def leading(x: Tensor, ws: list[Tensor], fuse: bool, group: Any) -> list[Tensor]:
    name, size = traced.name_and_size(group)
    if size == 1:
        return [x @ w for w in ws]
    return list(traced.operators().leading_matmul(x, ws, fuse, name, size))


def trailing(x: Tensor, w: Tensor, fuse: bool, group: Any) -> Tensor:
    name, size = traced.name_and_size(group)
    if size == 1:
        return x @ w
    return cast(Tensor, traced.operators().trailing_matmul(x, w, fuse, name, size))


# The operators. The backward operators return only the gradients for which `wanted` is true.


def _checked_communicator(group: str, size: int, x: Tensor, ws: Sequence[Tensor]) -> Communicator:
    """Returns the communicator of the group named `group`, after validating the operands."""
    comm = communicator_for(traced.group_for(group, size))
    with checks.notify_peers_on_error(comm):
        checks.check_operands(x, ws)
    return comm


def _leading_matmul(x: Tensor, ws: list[Tensor], fuse: bool, group: str, size: int) -> list[Tensor]:
    return schedules.leading(_checked_communicator(group, size, x, ws), fuse, x, ws)


def _trailing_matmul(x: Tensor, w: Tensor, fuse: bool, group: str, size: int) -> Tensor:
    return schedules.trailing(_checked_communicator(group, size, x, [w]), fuse, x, w)


def _leading_matmul_backward(
    x: Tensor,
    ws: list[Tensor],
    gradients: list[Tensor],
    wanted: list[bool],
    fuse: bool,
    group: str,
    size: int,
) -> list[Tensor]:
    comm = _checked_communicator(group, size, x, ws)
    results = schedules.leading_backward(comm, fuse, x, ws, gradients, wanted)
    return [result for result in results if result is not None]


def _trailing_matmul_backward(
    x: Tensor,
    ws: list[Tensor],
    gradients: list[Tensor],
    wanted: list[bool],
    fuse: bool,
    group: str,
    size: int,
) -> list[Tensor]:
    comm = _checked_communicator(group, size, x, ws)
    results = schedules.trailing_backward(comm, fuse, x, ws[0], gradients[0], wanted)
    return [result for result in results if result is not None]


# Fake implementations, which tell the compiler the shapes of the operators' results.


def _fake_leading(x: Tensor, ws: list[Tensor], fuse: bool, group: str, size: int) -> list[Tensor]:
    return [x.new_empty(size * x.shape[0], *x.shape[1:-1], w.shape[1]) for w in ws]


def _fake_trailing(x: Tensor, w: Tensor, fuse: bool, group: str, size: int) -> Tensor:
    # If `size` does not divide the sequence, the real operator raises, since it can tell the peers.
    return x.new_empty(x.shape[0] // size, *x.shape[1:-1], w.shape[1])


def _fake_grads(x: Tensor, ws: list[Tensor], _: object, wanted: list[bool], *rest: object) -> Any:
    return list(itertools.compress([x.new_empty(x.shape), *map(torch.empty_like, ws)], wanted))


# Autograd formulas for the forward operators.


def _setup_context(ctx: Any, inputs: tuple[Any, ...], output: object) -> None:
    x, ws, *ctx.options = inputs
    operands = [x, ws] if isinstance(ws, Tensor) else [x, *ws]
    ctx.wanted = [operand.requires_grad for operand in operands]
    ctx.save_for_backward(*operands)


def _run_backward(operator: Any, ctx: Any, gradients: list[Tensor]) -> list[Tensor | None]:
    """Calls a backward operator, and returns its gradients with None for those not wanted."""
    x, *ws = ctx.saved_tensors
    results = iter(operator(x, ws, gradients, ctx.wanted, *ctx.options))
    return [next(results) if is_wanted else None for is_wanted in ctx.wanted]


def _leading_backward(ctx: Any, gradients: list[Tensor]) -> tuple[Any, ...]:
    for_x, *for_ws = _run_backward(torch.ops.accel.leading_matmul_backward, ctx, gradients)
    return for_x, for_ws, None, None, None


def _trailing_backward(ctx: Any, gradient: Tensor) -> tuple[Any, ...]:
    results = _run_backward(torch.ops.accel.trailing_matmul_backward, ctx, [gradient])
    return *results, None, None, None


traced.register(_leading_matmul, _fake_leading, _leading_backward, _setup_context)
traced.register(_trailing_matmul, _fake_trailing, _trailing_backward, _setup_context)
traced.register(_leading_matmul_backward, _fake_grads)
traced.register(_trailing_matmul_backward, _fake_grads)
