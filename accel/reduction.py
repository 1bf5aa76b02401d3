"""Brings checked tensors and numbers into the form that reducers serve, and back."""

import contextlib
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from . import dtypes, numerics, registry, scalars, torch_internals
from .arguments import is_integer_mean
from .errors import AccelError
from .float_mode import DefaultFloatMode
from .ops import ReduceOp
from .reducer import Call
from .refusal import Preparing
from .routing import NOTHING, Explanation, Route, choose
from .signature import NUMBERS, Signature


class Reduction(NamedTuple):
    """One op on one group. The caller holds the route's lock."""

    route: Route
    op: ReduceOp
    deterministic: bool
    codec: str | None = None
    layout: int = 0

    def of_tensor(self, tensor: torch.Tensor) -> torch.Tensor:
        if tensor.requires_grad and torch.is_grad_enabled():
            tracked: torch.Tensor = _Tracked.apply(tensor, self)  # type: ignore[no-untyped-call]
            return tracked
        call = self._call(tensor)
        if is_integer_mean(tensor.dtype, self.op):
            return self._integer_mean(call, tensor)
        with Preparing(self.route, tensor):
            result = torch.empty(tensor.shape, dtype=tensor.dtype, device=tensor.device)
            source, out = _flat(_dense(tensor), call.dtype), _flat(result, call.dtype)
        self._run(call, source, out)
        return result

    def in_place(self, tensor: torch.Tensor) -> None:
        call = self._call(tensor)
        with Preparing(self.route, tensor):
            flat = _flat(_dense(tensor), call.dtype)
        self._run(call, flat, flat)
        # By address: on a device with memory formats of its own, even flattening may copy.
        if flat.data_ptr() != tensor.data_ptr():
            # Inference mode lets this write to any tensor, as the reducers' own stores do.
            with torch.inference_mode():
                tensor.detach().copy_(flat.view(tensor.dtype).view(tensor.shape))
        torch_internals.bump_versions((tensor,))

    def of_numbers(self, numbers: Sequence[scalars.Number]) -> list[scalars.Number]:
        call, table = self._number_call(numbers)
        self._run(call, table, table)
        return scalars.reduce_table(table, self.op, len(numbers)) if numbers else []

    def explain(self, data: torch.Tensor | Sequence[scalars.Number]) -> Explanation:
        if isinstance(data, torch.Tensor):
            call, tensor = self._call(data), data
        else:
            call, tensor = self._number_call(data)
        reducer, declined = choose(call, self.route.reducers(tensor.device))
        return Explanation(reducer.name, declined, reducer.codec_for(call))

    def _call(self, tensor: torch.Tensor) -> Call:
        op, dtype, numel = self.op, tensor.dtype, tensor.numel()
        signature = Signature(op, dtypes.NAMES[dtype], numel, self.layout, codec=self.codec)
        if is_integer_mean(dtype, op):
            op, dtype, numel = ReduceOp.SUM, torch.int64, numel * (2 if dtype.itemsize == 8 else 1)
        elif dtype is torch.bool:
            op, dtype = ReduceOp.MIN if op is ReduceOp.MIN else ReduceOp.MAX, torch.uint8
        elif dtype.is_complex:
            dtype, numel = dtype.to_real(), 2 * numel
        return Call(op, dtype, numel, self.deterministic, signature, self.codec)

    def _number_call(self, numbers: Sequence[scalars.Number]) -> tuple[Call, torch.Tensor]:
        table = scalars.to_table(numbers, self.route.rank, self.route.size) if numbers else NOTHING
        signature = Signature(self.op, NUMBERS, len(numbers), self.layout, codec=self.codec)
        return Call(ReduceOp.SUM, torch.int64, table.numel(), self.deterministic, signature), table

    def _run(self, call: Call, source: torch.Tensor, out: torch.Tensor) -> None:
        choose(call, self.route.reducers(source.device))[0].all_reduce(call, source, out)

    def _integer_mean(self, call: Call, tensor: torch.Tensor) -> torch.Tensor:
        """The exact sum, rounded to float64 and divided. 64-bit values are summed in halves."""
        with Preparing(self.route, tensor):
            is_wide, is_signed = tensor.dtype.itemsize == 8, tensor.dtype.is_signed
            arithmetic = tensor.device if _has_float64(tensor.device) else _CPU
            values = tensor.reshape(-1).to(arithmetic).to(torch.int64, copy=True)
            if is_wide:
                high = values >> 32 if is_signed else values >> 32 & 0xFFFFFFFF
                values = torch.cat([values & 0xFFFFFFFF, high])
            values = values.to(tensor.device)
        self._run(call, values, values)

        halves = values.to(arithmetic).view(2 if is_wide else 1, tensor.numel())
        block = numerics.block_for(halves)
        means = []
        with DefaultFloatMode():
            for low, *upper in zip(*(half.split(block) for half in halves), strict=True):
                total = low.double() + upper[0].double() * 2.0**32 if upper else low.double()
                means.append(total / numerics.divisor(self.route.size, total))
        # As integers: a device without float64 may narrow what it is sent.
        bits = torch.cat(means).view(torch.int64).to(tensor.device)
        return bits.view(torch.float64).view(tensor.shape)


class _Tracked(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: torch.Tensor, reduction: Reduction) -> torch.Tensor:
        ctx.reduction = reduction
        return reduction.of_tensor(tensor)

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None]:
        reduction: Reduction = ctx.reduction
        if reduction.op in (ReduceOp.MAX, ReduceOp.MIN):
            raise AccelError(f"all_reduce with {reduction.op.name} has no gradient")
        with reduction.route.lock:
            return reduction.of_tensor(gradient.to_dense()), None


_CPU = torch.device("cpu")


@functools.cache
def _has_float64(device: torch.device) -> bool:
    with contextlib.suppress(AccelError):
        return device == _CPU or "float64" in registry.platform_for(device.type).library_dtypes
    return False


def _dense(tensor: torch.Tensor) -> torch.Tensor:
    """The tensor itself if its memory holds its values in logical order, and otherwise a copy."""
    has_memory = tensor.data_ptr() != 0  # autograd's symbolic zeros have none
    if has_memory and tensor.is_contiguous() and not tensor.is_conj() and not tensor.is_neg():
        return tensor
    dense = torch.empty(tensor.shape, dtype=tensor.dtype, device=tensor.device)
    return dense.copy_(tensor.detach())


def _flat(dense: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    if dense.stride() == (1,) and dense.dtype is dtype and not dense.requires_grad:
        return dense
    # Not view(-1): a single element counts as contiguous whatever its stride, and keeps it.
    return dense.detach().as_strided((dense.numel(),), (1,)).view(dtype)
