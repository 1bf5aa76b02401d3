"""The public collectives."""

from typing import Any, TypeVar

import numpy as np
import torch
from torch.distributed import ProcessGroup

from . import arguments, arrays, nesting, scalars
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
    deterministic: bool | None = None,
) -> Data:
    """Combines `data` across the ranks of `group` and returns the result. `data` is untouched.

    `data` is a tensor, a NumPy array, a Python number, or lists and tuples of them; the result has
    the same type and shape. The MEAN of integers is float64. Gradients flow through SUM and MEAN.
    `deterministic` asks for the numeric promise, which the CPU keeps in any case: with it, an
    accelerator gives the CPU's bits.
    """
    route = routes.get(id(default_group() if group is None else group)) or route_for(group)
    result: Any = route.shortcut(data, op, deterministic, False)
    if result is None:
        result = untraced(_all_reduce)(route, data, op, deterministic)
    return result  # type: ignore[no-any-return]


def all_reduce_(
    tensor: Writable,
    op: OpLike = ReduceOp.SUM,
    group: ProcessGroup | None = None,
    *,
    deterministic: bool | None = None,
) -> Writable:
    """`all_reduce` in place, on a tensor or a NumPy array, which is returned.

    Autograd does not track it, but sees that the tensor has changed.
    """
    route = routes.get(id(default_group() if group is None else group)) or route_for(group)
    if route.shortcut(tensor, op, deterministic, True) is None:
        untraced(_all_reduce_in_place)(route, tensor, op, deterministic)
    return tensor


def explain(
    data: object,
    group: ProcessGroup | None = None,
    *,
    op: OpLike = ReduceOp.SUM,
    deterministic: bool | None = None,
) -> Explanation:
    """Which reducer `all_reduce` would use for a tensor, array or number, and why not a better one.

    Like any first use of a group that accel did not make, the first is collective.
    """
    route = route_for(group)
    with route.lock:
        reduction = Reduction(route, *_options(op, deterministic))
        if isinstance(data, list | tuple):
            raise TypeError("explain takes one tensor, array or number at a time")
        operand = _operand(data, reduction.op)
        return reduction.explain(operand if isinstance(operand, torch.Tensor) else [operand])


def _all_reduce(route: Route, data: Data, op: OpLike, deterministic: bool | None) -> Data:
    with route.lock:
        with Preparing(route, data):
            reduction = Reduction(route, *_options(op, deterministic))
            operands = [_operand(leaf, reduction.op) for leaf in nesting.leaves(data)]
        return _reduce_leaves(reduction, data, operands)


def _all_reduce_in_place(
    route: Route, data: object, op: OpLike, deterministic: bool | None
) -> None:
    with route.lock:
        with Preparing(route, data):
            reduction = Reduction(route, *_options(op, deterministic))
            target = _target(data, reduction.op)
        reduction.in_place(target)
    if isinstance(data, np.ndarray):
        arrays.write_back(target, data)


def _options(op: OpLike, deterministic: bool | None) -> tuple[ReduceOp, bool]:
    return arguments.parse_op(op), arguments.check_deterministic(deterministic)


def _operand(leaf: object, op: ReduceOp) -> torch.Tensor | scalars.Number:
    # First, because np.float64 is a float: one rank's np.mean() must meet another's 0.
    if isinstance(leaf, int | float | complex):
        scalars.check(leaf, op)
        return leaf
    if isinstance(leaf, np.ndarray | np.generic):
        leaf = arrays.to_tensor(leaf)
    if not isinstance(leaf, torch.Tensor):
        raise TypeError(
            f"cannot reduce a {type(leaf).__name__}: pass tensors, NumPy arrays, Python numbers,"
            " or lists and tuples of them"
        )
    arguments.check_tensor(leaf, op)
    return leaf


def _target(data: object, op: ReduceOp) -> torch.Tensor:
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
    arguments.check_tensor(tensor, op)
    arguments.check_fits_in_place(tensor.dtype, op)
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
