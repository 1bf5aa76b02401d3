"""The collectives as operators, for torch.compile. Only traced code imports this module.

An operator's arguments cannot be groups, so a group goes by its name. The operators have ordered
effects: a compiler that dropped or swapped calls on one rank would pair them wrongly.
"""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import ProcessGroup

from ..base import torch_internals
from ..comm import fast_path
from ..comm.communicator import Communicator, communicator_for
from ..comm.dispatch import result_dtype
from ..comm.work import Plan
from ..errors import AccelError
from ..ops import ReduceOp
from ..tensors import arguments, nesting
from . import coalescing, plans

_WORLD = ""


# What the compiler traces.


def takes(data: object, op: object, group: Any, codec: object, deterministic: object) -> bool:
    """Otherwise the call is a graph break, and raises as it would without the compiler."""
    if not has_name(group):
        return False
    name, leaves = _op_name(op, codec, deterministic), nesting.leaves(data)
    if name is None or not leaves or not all(isinstance(leaf, torch.Tensor) for leaf in leaves):
        return False
    # The backward is traced ahead of time, so one that must raise would do so too early.
    tracks = torch.is_grad_enabled() and any(leaf.requires_grad for leaf in leaves)
    return name in ("sum", "mean") or not tracks


def all_reduce(data: Any, op: object, group: Any, codec: Any, deterministic: Any) -> Any:
    options = _op_name(op, codec, deterministic), place(group)[0], codec, deterministic
    if isinstance(data, torch.Tensor):
        return operators().all_reduce(data, *options)
    outs = operators().all_reduce_many(nesting.leaves(data), nesting.outline(data), *options)
    return nesting.rebuild(data, iter(outs))


def reduce_scatter(tensor: torch.Tensor, op: object, group: Any, deterministic: Any) -> Any:
    name = _op_name(op, None, deterministic)
    return operators().reduce_scatter(tensor, name, *place(group), deterministic)


def all_gather(tensor: torch.Tensor, group: Any) -> Any:
    return operators().all_gather(tensor, *place(group))


def operators() -> Any:
    """torch cannot recompute an operator with effects, so checkpointed code gets plain twins."""
    return torch.ops.accel_recomputable if _is_checkpointed() else torch.ops.accel


_is_checkpointed = torch.compiler.assume_constant_result(torch_internals.is_tracing_checkpoint)


def has_name(group: Any) -> bool:
    return group is None or bool(getattr(group, "group_name", ""))


def place(group: ProcessGroup | None) -> tuple[str, int]:
    if group is not None:
        return group.group_name, group.size()
    # Read in traced code, so that the compiler notices a new world.
    world = dist.group.WORLD
    return _WORLD, world.size() if dist.is_initialized() else 1  # type: ignore[union-attr]


def _op_name(op: object, codec: object, deterministic: object) -> str | None:
    """None if the options are bad."""
    # By name: to some versions of the compiler, torch's own ops are not constants.
    name: str | None = _checked_op_name(getattr(op, "name", op), codec, deterministic)
    return name


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _checked_op_name(op: object, codec: object, deterministic: object) -> str | None:
    try:
        parsed = arguments.parse_op(op)
        arguments.parse_codec(codec, parsed, arguments.check_deterministic(deterministic))
    except (TypeError, ValueError):
        return None
    return parsed.value


# The operators.


def group_for(name: str, size: int | None = None) -> ProcessGroup | None:
    group = None if name == _WORLD else torch_internals.group_named(name)
    if (group is None and name != _WORLD) or size not in (None, communicator_for(group).size):
        raise AccelError("this code was compiled for a group that has since been destroyed")
    return group


def _all_reduce(
    tensor: torch.Tensor, op: str, group: str, codec: str | None, deterministic: bool | None
) -> torch.Tensor:
    comm = communicator_for(group_for(group))
    result = None if codec else comm.fast_path(tensor, ReduceOp(op), deterministic, False)
    return _or_general(result, plans.all_reduce, comm, tensor, op, codec, deterministic)


def _all_reduce_many(
    tensors: Sequence[torch.Tensor],
    outline: str,
    op: str,
    group: str,
    codec: str | None,
    deterministic: bool | None,
) -> list[torch.Tensor]:
    def plan(comm: Communicator, _: object) -> Plan:
        reduction = plans.reduction_for(comm, op, codec, deterministic)
        operands = [plans.operand_for(tensor, reduction) for tensor in tensors]
        outs = [reduction.new_result(tensor, tensor.shape) for tensor in tensors]
        return Plan(lambda: (coalescing.all_reduce(reduction, outline, operands, outs), outs)[1])

    return list(plans.perform(plan, communicator_for(group_for(group)), tensors, False))


def _reduce_scatter(
    tensor: torch.Tensor, op: str, group: str, size: int, deterministic: bool | None
) -> torch.Tensor:
    comm = communicator_for(group_for(group, size))
    result = fast_path.reduce_scatter(comm, tensor, ReduceOp(op), deterministic)
    return _or_general(result, plans.reduce_scatter, comm, tensor, op, deterministic)


def _all_gather(tensor: torch.Tensor, group: str, size: int) -> torch.Tensor:
    comm = communicator_for(group_for(group, size))
    return _or_general(fast_path.all_gather(comm, tensor), plans.all_gather, comm, tensor)


def _or_general(
    result: torch.Tensor | None,
    planner: plans.Planner,
    comm: Communicator,
    data: object,
    *options: Any,
) -> torch.Tensor:
    """Returns the fast path's `result`, or runs the call on the general path if there is none."""
    return plans.perform(planner, comm, data, False, *options) if result is None else result


# Their results' shapes.


def _reduced(tensor: torch.Tensor, op: str, *_: object) -> torch.Tensor:
    return tensor.new_empty(tensor.shape, dtype=result_dtype(tensor.dtype, ReduceOp(op)))


def _all_reduced(tensors: list[torch.Tensor], outline: str, op: str, *_: object) -> Any:
    return [_reduced(tensor, op) for tensor in tensors]


def _scattered(tensor: torch.Tensor, op: str, group: str, size: int, *_: object) -> torch.Tensor:
    # A shape that does not divide is refused when the call runs, where the peers are told.
    shape = (tensor.shape[0] // size, *tensor.shape[1:]) if tensor.ndim else ()
    return tensor.new_empty(shape, dtype=result_dtype(tensor.dtype, ReduceOp(op)))


def _gathered(tensor: torch.Tensor, group: str, size: int) -> torch.Tensor:
    return tensor.new_empty(arguments.gathered_shape(tensor.shape, size))


# Their gradients.


def _keep_options(ctx: Any, inputs: tuple[Any, ...], output: object) -> None:
    data, *ctx.options = inputs
    ctx.is_scalar = isinstance(data, torch.Tensor) and data.ndim == 0
    ctx.tracked = [] if isinstance(data, torch.Tensor) else [t.requires_grad for t in data]


def _all_reduce_backward(ctx: Any, gradient: torch.Tensor) -> tuple[Any, ...]:
    return torch.ops.accel.all_reduce(gradient, *ctx.options), None, None, None, None


def _all_reduce_many_backward(ctx: Any, gradients: list[torch.Tensor]) -> tuple[Any, ...]:
    wanted = list(itertools.compress(gradients, ctx.tracked))
    reduced = iter(torch.ops.accel.all_reduce_many(wanted, *ctx.options))
    return [next(reduced) if is_tracked else None for is_tracked in ctx.tracked], *[None] * 5


def _reduce_scatter_backward(ctx: Any, gradient: torch.Tensor) -> tuple[Any, ...]:
    op, group, size, _ = ctx.options
    share = gradient / size if op == "mean" else gradient
    return torch.ops.accel.all_gather(share, group, size), None, None, None, None


def _all_gather_backward(ctx: Any, gradient: torch.Tensor) -> tuple[Any, ...]:
    mine = torch.ops.accel.reduce_scatter(gradient, "sum", *ctx.options, None)
    return mine.view(()) if ctx.is_scalar else mine, None, None


def register(
    function: Callable[..., Any], fake: Any, backward: Any = None, keep: Any = _keep_options
) -> None:
    for namespace in ("accel", "accel_recomputable"):
        name = f"{namespace}::{function.__name__.removeprefix('_')}"
        operator = torch.library.custom_op(name, function, mutates_args=())
        operator.register_fake(fake)
        if backward is not None:
            operator.register_autograd(backward, setup_context=keep)
        if namespace == "accel":
            torch_internals.keep_in_order(operator)


register(_all_reduce, _reduced, _all_reduce_backward)
register(_all_reduce_many, _all_reduced, _all_reduce_many_backward)
register(_reduce_scatter, _scattered, _reduce_scatter_backward)
register(_all_gather, _gathered, _all_gather_backward)
