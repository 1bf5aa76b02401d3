"""The public collectives."""

from typing import Any, Literal, TypeVar, overload

import torch
from torch.compiler import is_dynamo_compiling
from torch.distributed import ProcessGroup, Work

from ..base.torch_internals import default_group, untraced
from ..comm import fast_path
from ..comm.communicator import Communicator, communicator_for, communicators
from ..ops import ReduceOp
from ..tensors import arrays
from ..tensors.arguments import OpLike
from . import plans

Data = TypeVar("Data")
Dense = TypeVar("Dense", bound=torch.Tensor | arrays.Array)
Group = ProcessGroup | None


# fmt: off
@overload
def all_reduce(data: Data, op: OpLike = ..., group: Group = ..., *, codec: str | None = ...,
               deterministic: bool | None = ..., async_op: Literal[False] = ...) -> Data: ...
@overload
def all_reduce(data: object, op: OpLike = ..., group: Group = ..., *, codec: str | None = ...,
               deterministic: bool | None = ..., async_op: Literal[True]) -> Work: ...
# fmt: on
def all_reduce(
    data: object,
    op: OpLike = ReduceOp.SUM,
    group: Group = None,
    *,
    codec: str | None = None,
    deterministic: bool | None = None,
    async_op: bool = False,
) -> Any:
    """Combines `data` across the ranks of `group` and returns the result. `data` is untouched.

    `data` is a tensor, a NumPy array, a Python number, or lists, tuples and dicts of them; the
    result has the same type and shape. The MEAN of integers is float64. Gradients flow through SUM
    and MEAN. `deterministic` asks for the numeric promise, which the CPU keeps in any case: with
    it, an accelerator gives the CPU's bits. `codec` is "fp", which keeps the promise too, or one
    that loses precision to send fewer bytes: "int8", "int6" or "int4". With `async_op`, this and
    the other collectives return a `Work` whose future holds the result.
    """
    if is_dynamo_compiling():
        from . import traced

        if async_op is False and traced.takes(data, op, group, codec, deterministic):
            return traced.all_reduce(data, op, group, codec, deterministic)
    elif codec is None and async_op is False:
        comm = communicators.get(id(default_group() if group is None else group))
        if comm and (result := comm.fast_path(data, op, deterministic, False)) is not None:
            return result
    return untraced(_perform)(plans.all_reduce, group, data, async_op, op, codec, deterministic)


# fmt: off
@overload
def all_reduce_(tensor: Dense, op: OpLike = ..., group: Group = ..., *, codec: str | None = ...,
                deterministic: bool | None = ..., async_op: Literal[False] = ...) -> Dense: ...
@overload
def all_reduce_(tensor: Dense, op: OpLike = ..., group: Group = ..., *, codec: str | None = ...,
                deterministic: bool | None = ..., async_op: Literal[True]) -> Work: ...
# fmt: on
def all_reduce_(
    tensor: object,
    op: OpLike = ReduceOp.SUM,
    group: Group = None,
    *,
    codec: str | None = None,
    deterministic: bool | None = None,
    async_op: bool = False,
) -> Any:
    """`all_reduce` in place, on a tensor or a NumPy array, which is returned.

    Autograd does not track it, but sees that the tensor has changed.
    """
    if codec is None and async_op is False:
        comm = communicators.get(id(default_group() if group is None else group))
        if comm and comm.fast_path(tensor, op, deterministic, True) is not None:
            return tensor
    return untraced(_perform)(plans.all_reduce_, group, tensor, async_op, op, codec, deterministic)


# fmt: off
@overload
def reduce_scatter(tensor: Dense, op: OpLike = ..., group: Group = ..., *,
                   deterministic: bool | None = ..., async_op: Literal[False] = ...) -> Dense: ...
@overload
def reduce_scatter(tensor: Dense, op: OpLike = ..., group: Group = ..., *,
                   deterministic: bool | None = ..., async_op: Literal[True]) -> Work: ...
# fmt: on
def reduce_scatter(
    tensor: object,
    op: OpLike = ReduceOp.SUM,
    group: Group = None,
    *,
    deterministic: bool | None = None,
    async_op: bool = False,
) -> Any:
    """This rank's slice, along dimension 0, of what `all_reduce` would give.

    The group's size must divide that dimension. Gradients flow through SUM and MEAN.
    """
    if async_op is False and not is_dynamo_compiling():
        result = fast_path.reduce_scatter(_communicator(group), tensor, op, deterministic)
        if result is not None:
            return result
    elif async_op is False and isinstance(tensor, torch.Tensor):
        from . import traced

        if traced.takes(tensor, op, group, None, deterministic):
            return traced.reduce_scatter(tensor, op, group, deterministic)
    return untraced(_perform)(plans.reduce_scatter, group, tensor, async_op, op, deterministic)


@overload
def all_gather(tensor: Dense, group: Group = ..., *, async_op: Literal[False] = ...) -> Dense: ...
@overload
def all_gather(tensor: Dense, group: Group = ..., *, async_op: Literal[True]) -> Work: ...
def all_gather(tensor: object, group: Group = None, *, async_op: bool = False) -> Any:
    """Every rank's tensor, in the order of the ranks, concatenated along dimension 0.

    Tensors with no dimension are stacked. Gradients flow through it.
    """
    if async_op is False and not is_dynamo_compiling():
        if (result := fast_path.all_gather(_communicator(group), tensor)) is not None:
            return result
    elif async_op is False and isinstance(tensor, torch.Tensor):
        from . import traced

        if traced.takes(tensor, ReduceOp.SUM, group, None, None):
            return traced.all_gather(tensor, group)
    return untraced(_perform)(plans.all_gather, group, tensor, async_op)


# fmt: off
@overload
def broadcast_(tensor: Dense, *, group_src: int = ..., group: Group = ...,
               async_op: Literal[False] = ...) -> Dense: ...
@overload
def broadcast_(tensor: Dense, *, group_src: int = ..., group: Group = ...,
               async_op: Literal[True]) -> Work: ...
# fmt: on
def broadcast_(
    tensor: object, *, group_src: int = 0, group: Group = None, async_op: bool = False
) -> Any:
    """Overwrites `tensor` with that of rank `group_src` of the group, and returns it.

    Autograd does not track it, but sees that the tensor has changed.
    """
    is_plain = async_op is False and not is_dynamo_compiling()
    if is_plain and fast_path.broadcast_(_communicator(group), tensor, group_src) is not None:
        return tensor
    return untraced(_perform)(plans.broadcast_, group, tensor, async_op, group_src)


@overload
def barrier(group: Group = ..., *, async_op: Literal[False] = ...) -> None: ...
@overload
def barrier(group: Group = ..., *, async_op: Literal[True]) -> Work: ...
def barrier(group: Group = None, *, async_op: bool = False) -> Any:
    """Returns once every rank has called it, and has finished the work on its current stream.

    The ranks meet on the CPU, so on every platform an absent one is named.
    """
    return untraced(_perform)(plans.barrier, group, (), async_op)


def _communicator(group: Group) -> Communicator:
    """The two all-reduces write this out, as a call costs them a few percent."""
    return communicators.get(id(default_group() if group is None else group)) or communicator_for(
        group
    )


def _perform(
    planner: plans.Planner, group: Group, data: object, async_op: bool, *options: object
) -> Any:
    return plans.perform(planner, communicator_for(group), data, async_op, *options)
