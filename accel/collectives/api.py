"""The public collectives, such as `accel.all_reduce`.

Most try the fast path first (`comm/fast_path.py`), and otherwise take the general path
(`plans.py`). Under torch.compile, the out-of-place collectives become the operators in `traced.py`.
"""

from typing import Any, Literal, TypeVar, overload

import numpy as np
import torch
from torch.compiler import is_dynamo_compiling
from torch.distributed import ProcessGroup, Work

from ..base.c10d_internals import default_group
from ..base.torch_internals import never_traced
from ..comm import fast_path, queued_fast_path
from ..comm.communicator import Communicator, communicator_for, communicators
from ..comm.general_path import Planner, perform
from ..ops import ReduceOp
from ..tensors import arrays
from ..tensors.arguments import OpLike
from . import plans, values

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
    """Reduces `data` across the ranks of `group`, and returns the result. `data` is not modified.

    `data` is a tensor, a NumPy array, a Python number, or nested lists, tuples and dicts of them.
    The result has the same type and shape, except that the MEAN of integers is float64. Gradients
    flow through SUM and MEAN.

    `deterministic=True` makes an accelerator give the same bits as the CPU, on every rank and in
    every run (see docs/numerics.md). The CPU is always deterministic. The default follows
    `torch.use_deterministic_algorithms`.

    `codec` chooses how the values are sent. "fp" is lossless, and implies `deterministic`. "int8",
    "int6" and "int4" lose precision in order to send fewer bytes.

    With `async_op=True`, this and the other collectives return a `Work` whose future holds the
    result.
    """
    if is_dynamo_compiling():
        from . import traced

        if async_op is False and traced.can_compile(data, op, group, codec, deterministic):
            return traced.all_reduce(data, op, group, codec, deterministic)
    elif codec is None and async_op is False:
        comm = communicators.get(id(default_group() if group is None else group))
        if comm and (result := comm.fast_path(data, op, deterministic, False)) is not None:
            return result
        if comm and (result := _other_fast_path(comm, data, op, deterministic)) is not None:
            return result
    elif (
        async_op is False
        and (result := _coded(group, data, op, deterministic, False, codec)) is not None
    ):
        return result
    return _perform(plans.all_reduce, group, data, async_op, op, codec, deterministic)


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
    """Runs `all_reduce` in place on a tensor or a NumPy array, and returns that same object.

    No gradient flows through the call. It increments the tensor's version counter, so autograd
    still detects that a saved tensor was modified.
    """
    if codec is None and async_op is False:
        comm = communicators.get(id(default_group() if group is None else group))
        if comm and comm.fast_path(tensor, op, deterministic, True) is not None:
            return tensor
        if comm and _array_fast_path(comm, tensor, op, deterministic):
            return tensor
    elif codec is None and async_op is True and (work := _start(group, tensor, op, deterministic)):
        return work
    elif async_op is False and _coded(group, tensor, op, deterministic, True, codec) is not None:
        return tensor
    return _perform(plans.all_reduce_, group, tensor, async_op, op, codec, deterministic)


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
    """Returns this rank's slice, along dimension 0, of the result that `all_reduce` would give.

    The size of that dimension must be a multiple of the group's size. Gradients flow through SUM
    and MEAN.
    """
    if async_op is False and not is_dynamo_compiling():
        result = fast_path.reduce_scatter(_communicator(group), tensor, op, deterministic)
        if result is not None:
            return result
    elif async_op is False and isinstance(tensor, torch.Tensor):
        from . import traced

        if traced.can_compile(tensor, op, group, None, deterministic):
            return traced.reduce_scatter(tensor, op, group, deterministic)
    return _perform(plans.reduce_scatter, group, tensor, async_op, op, deterministic)


@overload
def all_gather(tensor: Dense, group: Group = ..., *, async_op: Literal[False] = ...) -> Dense: ...
@overload
def all_gather(tensor: Dense, group: Group = ..., *, async_op: Literal[True]) -> Work: ...
def all_gather(tensor: object, group: Group = None, *, async_op: bool = False) -> Any:
    """Returns all the ranks' tensors, concatenated along dimension 0 in rank order.

    Zero-dimensional tensors are stacked. Gradients flow through the call.
    """
    if async_op is False and not is_dynamo_compiling():
        if (result := fast_path.all_gather(_communicator(group), tensor)) is not None:
            return result
    elif async_op is False and isinstance(tensor, torch.Tensor):
        from . import traced

        if traced.can_compile(tensor, ReduceOp.SUM, group, None, None):
            return traced.all_gather(tensor, group)
    return _perform(plans.all_gather, group, tensor, async_op)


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
    """Overwrites `tensor` with the tensor of the group's rank `group_src`, and returns it.

    No gradient flows through the call. On the receiving ranks it increments the tensor's version
    counter, so autograd still detects that a saved tensor was modified.
    """
    is_plain = async_op is False and not is_dynamo_compiling()
    if is_plain and fast_path.broadcast_(_communicator(group), tensor, group_src) is not None:
        return tensor
    return _perform(plans.broadcast_, group, tensor, async_op, group_src)


@overload
def barrier(group: Group = ..., *, async_op: Literal[False] = ...) -> None: ...
@overload
def barrier(group: Group = ..., *, async_op: Literal[True]) -> Work: ...
def barrier(group: Group = None, *, async_op: bool = False) -> Any:
    """Waits until every rank has called it, and has finished the work on its current stream.

    The barrier itself runs on the CPU, so on every platform the error names a rank that is missing.
    """
    if async_op is False and not is_dynamo_compiling() and fast_path.barrier(_communicator(group)):
        return None
    return _perform(plans.barrier, group, (), async_op)


def _communicator(group: Group) -> Communicator:
    """Returns the group's communicator.

    `all_reduce` and `all_reduce_` inline the lookup, because one more function call would slow them
    by a few percent.
    """
    comm = communicators.get(id(default_group() if group is None else group))
    return comm or communicator_for(group)


@never_traced
def _other_fast_path(comm: Communicator, data: object, op: object, deterministic: object) -> Any:
    run = values.BY_TYPE.get(type(data))
    return run and run(comm, data, op, deterministic)


@never_traced
def _array_fast_path(comm: Communicator, data: object, op: object, deterministic: object) -> bool:
    is_array = type(data) is np.ndarray
    return is_array and values.array_in_place(comm, data, op, deterministic) is not None


@never_traced
def _coded(group: Group, *given: Any) -> torch.Tensor | None:
    """Tries the fast path for an all-reduce that names a codec."""
    comm = _communicator(group)
    return comm.prepared.all_reduce(*given) if comm.has_fast_paths and comm.prepared else None


@never_traced
def _start(group: Group, tensor: object, op: object, deterministic: object) -> Work | None:
    return queued_fast_path.all_reduce_(_communicator(group), tensor, op, deterministic, tensor)


@never_traced
def _perform(planner: Planner, group: Group, data: object, async_op: bool, *options: object) -> Any:
    return perform(planner, communicator_for(group), data, async_op, *options)
