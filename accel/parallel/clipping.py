"""Implements `clip_grad_norm_`, whose norm does not depend on how the gradients are sharded.

A sum of floats depends on its order. So each tensor's squares are scaled by a power of two, which
its largest value sets, and cut to whole numbers. Those add up exactly, in any order.
"""

import math
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from ..collectives import api
from ..tensors import dtypes
from ..tensors.arguments import is_number
from ..tensors.float_mode import DefaultFloatMode

# The largest value is scaled to below 2**_BITS. 2**24 squares of it still fit in an int64.
_BITS = 19
# How many values are handled at a time. On the CPU they should stay in the cache.
_CPU_BLOCK, _DEVICE_BLOCK = 1 << 17, 1 << 24
_LEAST_EXPONENT = {torch.float32: -100, torch.float64: -1000}
# As in torch's function.
_EPSILON = 1e-6


@torch.no_grad()
def clip_grad_norm_(parameters: Tensor | Iterable[Tensor], max_norm: float | Tensor) -> Tensor:
    """Scales the gradients so that their joint 2-norm is at most `max_norm`. Returns that norm.

    The gradients may be plain tensors or FSDP2's, and the bits are the same for both. With FSDP2,
    all ranks must call this. It waits for the device.
    """
    max_norm = max_norm.item() if isinstance(max_norm, Tensor) else max_norm
    if not is_number(max_norm) or not max_norm >= 0:
        raise ValueError(f"max_norm must be a number that is not negative, not {max_norm!r}")
    listed = [parameters] if isinstance(parameters, Tensor) else parameters
    gradients = [parameter.grad for parameter in listed if parameter.grad is not None]
    if not gradients:
        return torch.zeros(())
    parts = [_values_of(gradient) for gradient in gradients]
    largest = _over_shards(gradients, _numbers([_largest(part) for part in parts]), "max")
    if all(map(math.isfinite, largest)):
        least = (_LEAST_EXPONENT[dtypes.accumulator(part.dtype)] for part in parts)
        exponents = [max(math.frexp(x)[1], low) for x, low in zip(largest, least, strict=True)]
        sums = list(map(_sums_of_squares, parts, exponents))
        totals = _over_shards(gradients, [sum(each.tolist()) for each in sums], "sum")
        norm = _norm(totals, exponents)
    else:
        norm = math.nan if any(map(math.isnan, largest)) else math.inf
    if not (factor := max_norm / (norm + _EPSILON)) >= 1:
        for gradient in gradients:
            _local(gradient).mul_(factor)
    dtype = torch.float64 if any(part.dtype is torch.float64 for part in parts) else torch.float32
    return torch.tensor(norm, dtype=dtype, device=parts[0].device)


def _local(gradient: Any) -> Tensor:
    return gradient.to_local() if hasattr(gradient, "to_local") else gradient  # type: ignore[no-any-return]


def _values_of(gradient: Tensor) -> Tensor:
    values = _local(gradient)
    values = values.coalesce().values() if values.is_sparse else values
    values = torch.view_as_real(values.resolve_conj()) if values.is_complex() else values
    return values.reshape(-1)


def _largest(values: Tensor) -> Tensor:
    if not values.numel():
        return values.new_zeros(())
    low, high = values.aminmax()
    return torch.maximum(-low, high)


def _numbers(scalars: Sequence[Tensor]) -> list[float]:
    if len({(each.device, each.dtype) for each in scalars}) == 1:
        return torch.stack(list(scalars)).tolist()
    return [each.item() for each in scalars]


def _sums_of_squares(values: Tensor, exponent: int) -> Tensor:
    """Returns whole numbers that add up to the squares of `values * 2**(_BITS - exponent)`."""
    wide, scale = dtypes.accumulator(values.dtype), 2.0 ** (_BITS - exponent)
    with DefaultFloatMode():
        blocks = values.split(_CPU_BLOCK if values.is_cpu else _DEVICE_BLOCK)
        return torch.stack([(b.to(wide) * scale).square_().to(torch.int64).sum() for b in blocks])


def _over_shards(gradients: Sequence[Any], numbers: list[Any], op: str) -> list[Any]:
    """Reduces each gradient's number over the ranks that hold its other shards."""
    places: dict[Any, list[int]] = {}
    for place, gradient in enumerate(gradients):
        for axis, placement in enumerate(getattr(gradient, "placements", ())):
            if placement.is_partial():
                raise ValueError("a gradient is a partial sum: redistribute it first")
            if not placement.is_replicate():
                places.setdefault((axis, gradient.device_mesh.get_group(axis)), []).append(place)
    for (_, group), listed in places.items():
        results = api.all_reduce([numbers[place] for place in listed], op, group)
        for place, result in zip(listed, results, strict=True):
            numbers[place] = result
    return numbers


def _norm(totals: Sequence[int], exponents: Sequence[int]) -> float:
    pairs = [(total, exponent) for total, exponent in zip(totals, exponents, strict=True) if total]
    top = max((exponent for _, exponent in pairs), default=0)
    root = math.sqrt(
        math.fsum(math.ldexp(total, 2 * (exponent - top)) for total, exponent in pairs)
    )
    return root * 2.0 ** (top - _BITS)
