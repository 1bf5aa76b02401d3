"""The public collectives."""

from typing import Any, TypeVar

import numpy as np
import torch
from torch.distributed import ProcessGroup

from . import arguments, arrays, codecs, nesting, scalars
from .arguments import OpLike
from .ops import ReduceOp
from .reduction import Reduction
from .refusal import Preparing
from .routing import Explanation, Route, route_for, routes
from .torch_internals import default_group, untraced

Data = TypeVar("Data")
Writable = TypeVar("Writable", bound=torch.Tensor | arrays.Array)


def all_reduce(
    data: Data,
    op: OpLike = ReduceOp.SUM,
    group: ProcessGroup | None = None,
    *,
    codec: str | None = None,
    deterministic: bool | None = None,
) -> Data:
    """Combines `data` across the ranks of `group` and returns the result. `data` is untouched.

    `data` is a tensor, a NumPy array, a Python number, or lists and tuples of them; the result has
    the same type and shape. The MEAN of integers is float64. Gradients flow through SUM and MEAN.
    `deterministic` asks for the numeric promise, which the CPU keeps in any case: with it, an
    accelerator gives the CPU's bits. `codec` is "fp", which keeps the promise too, or one that
    loses precision to send fewer bytes: "int8", "int6" or "int4".
    """
    route = routes.get(id(default_group() if group is None else group)) or route_for(group)
    result: Any = route.shortcut(data, op, deterministic, False) if codec is None else None
    if result is None:
        result = untraced(_all_reduce)(route, data, op, codec, deterministic)
    return result  # type: ignore[no-any-return]


def all_reduce_(
    tensor: Writable,
    op: OpLike = ReduceOp.SUM,
    group: ProcessGroup | None = None,
    *,
    codec: str | None = None,
    deterministic: bool | None = None,
) -> Writable:
    """`all_reduce` in place, on a tensor or a NumPy array, which is returned.

    Autograd does not track it, but sees that the tensor has changed.
    """
    route = routes.get(id(default_group() if group is None else group)) or route_for(group)
    if codec is not None or route.shortcut(tensor, op, deterministic, True) is None:
        untraced(_all_reduce_in_place)(route, tensor, op, codec, deterministic)
    return tensor


def explain(
    data: object,
    group: ProcessGroup | None = None,
    *,
    op: OpLike = ReduceOp.SUM,
    codec: str | None = None,
    deterministic: bool | None = None,
) -> Explanation:
    """Which reducer `all_reduce` would use for a tensor, array or number, and why not a better one.

    Like any first use of a group that accel did not make, the first is collective.
    """
    route = route_for(group)
    with route.lock:
        reduction = _reduction(route, op, codec, deterministic)
        if isinstance(data, list | tuple):
            raise TypeError("explain takes one tensor, array or number at a time")
        operand = _operand(data, reduction)
        return reduction.explain(operand if isinstance(operand, torch.Tensor) else [operand])


def _all_reduce(
    route: Route, data: Data, op: OpLike, codec: str | None, deterministic: bool | None
) -> Data:
    with route.lock:
        with Preparing(route, data):
            reduction = _reduction(route, op, codec, deterministic)
            operands = [_operand(leaf, reduction) for leaf in nesting.leaves(data)]
        return _reduce_leaves(reduction, data, operands)


def _all_reduce_in_place(
    route: Route, data: object, op: OpLike, codec: str | None, deterministic: bool | None
) -> None:
    with route.lock:
        with Preparing(route, data):
            reduction = _reduction(route, op, codec, deterministic)
            target = _target(data, reduction)
        reduction.in_place(target)
    if isinstance(data, np.ndarray):
        arrays.write_back(target, data)


def _reduction(
    route: Route, op: OpLike, codec: str | None, deterministic: bool | None
) -> Reduction:
    op, deterministic = arguments.parse_op(op), arguments.check_deterministic(deterministic)
    codec = arguments.parse_codec(codec, op, deterministic)
    return Reduction(route, op, deterministic or codec == codecs.LOSSLESS, codec)


def _operand(leaf: object, reduction: Reduction) -> torch.Tensor | scalars.Number:
    # First, because np.float64 is a float: one rank's np.mean() must meet another's 0.
    if isinstance(leaf, int | float | complex):
        scalars.check(leaf, reduction.op)
        return leaf
    if isinstance(leaf, np.ndarray | np.generic):
        leaf = arrays.to_tensor(leaf)
    if not isinstance(leaf, torch.Tensor):
        raise TypeError(
            f"cannot reduce a {type(leaf).__name__}: pass tensors, NumPy arrays, Python numbers,"
            " or lists and tuples of them"
        )
    arguments.check_tensor(leaf, reduction.op)
    arguments.check_codec_takes(leaf.dtype, reduction.codec)
    return leaf


def _target(data: object, reduction: Reduction) -> torch.Tensor:
    if isinstance(data, np.ndarray):
        arrays.check_writable(data)
        tensor = arrays.to_tensor(data)
    elif isinstance(data, torch.Tensor):
        tensor = data
    else:
        raise TypeError(
            f"all_reduce_ needs a tensor or a NumPy array, not {type(data).__name__}:"
            " use accel.all_reduce"
        )
    arguments.check_tensor(tensor, reduction.op)
    arguments.check_codec_takes(tensor.dtype, reduction.codec)
    arguments.check_fits_in_place(tensor.dtype, reduction.op)
    if not tensor.is_contiguous():
        arguments.check_no_overlap(tensor.shape, tensor.stride(), data)
    return tensor


def _reduce_leaves(
    reduction: Reduction, data: Data, operands: list[torch.Tensor | scalars.Number]
) -> Data:
    """One call for all the numbers, then one per tensor."""
    kinds = "".join("t" if isinstance(operand, torch.Tensor) else "n" for operand in operands)
    parts = (reduction._replace(layout=digest) for digest in nesting.digests(data, kinds))
    numbers = [operand for operand in operands if not isinstance(operand, torch.Tensor)]
    # An empty list is a call too, which the peers must have made.
    reduced_numbers = iter(next(parts).of_numbers(numbers) if numbers or not operands else ())

    results: list[object] = []
    for leaf, operand in zip(nesting.leaves(data), operands, strict=True):
        if not isinstance(operand, torch.Tensor):
            number = next(reduced_numbers)
            results.append(np.asarray(number)[()] if isinstance(leaf, np.generic) else number)
        elif isinstance(leaf, torch.Tensor):
            results.append(next(parts).of_tensor(operand))
        else:
            results.append(arrays.from_tensor(next(parts).of_tensor(operand), like=leaf))
    rebuilt: Data = nesting.rebuild(data, iter(results))
    return rebuilt
