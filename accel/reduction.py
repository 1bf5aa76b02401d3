"""Brings checked tensors and numbers into the form that reducers serve, and back."""

import contextlib
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from . import dtypes, scalars, torch_internals
from .arguments import is_integer_mean
from .errors import AccelError
from .float_mode import DefaultFloatMode
from .numerics import BLOCK
from .ops import ReduceOp
from .reducer import Call
from .routing import Explanation, Route
from .signature import NUMBERS, REFUSAL, Signature


class Reduction(NamedTuple):
    """One op on one group. The caller holds the route's lock."""

    route: Route
    op: ReduceOp
    deterministic: bool
    layout: int = 0

    def of_tensor(self, tensor: torch.Tensor) -> torch.Tensor:
        if tensor.requires_grad and torch.is_grad_enabled():
            tracked: torch.Tensor = _Tracked.apply(tensor, self)  # type: ignore[no-untyped-call]
            return tracked
        call = self._call(tensor)
        if is_integer_mean(tensor.dtype, self.op):
            return self._integer_mean(call, tensor)
        with Preparing(self.route):
            result = torch.empty(tensor.shape, dtype=tensor.dtype, device=tensor.device)
            source, out = _flat(_dense(tensor), call.dtype), _flat(result, call.dtype)
        self._run(call, source, out)
        return result

    def in_place(self, tensor: torch.Tensor) -> None:
        call = self._call(tensor)
        with Preparing(self.route):
            dense = _dense(tensor)
            flat = _flat(dense, call.dtype)
        self._run(call, flat, flat)
        if dense is not tensor:
            # Inference mode lets this write to any tensor, as the reducers' own stores do.
            with torch.inference_mode():
                tensor.detach().copy_(dense)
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
        reducer, declined = self.route.choose(call, tensor.device.type)
        return Explanation(reducer.name, declined)

    def _call(self, tensor: torch.Tensor) -> Call:
        op, dtype, numel = self.op, tensor.dtype, tensor.numel()
        signature = Signature(op, dtypes.NAMES[dtype], numel, self.layout)
        if is_integer_mean(dtype, op):
            op, dtype, numel = ReduceOp.SUM, torch.int64, numel * (2 if dtype.itemsize == 8 else 1)
        elif dtype is torch.bool:
            op, dtype = ReduceOp.MIN if op is ReduceOp.MIN else ReduceOp.MAX, torch.uint8
        elif dtype.is_complex:
            dtype, numel = dtype.to_real(), 2 * numel
        return Call(op, dtype, numel, self.deterministic, signature)

    def _number_call(self, numbers: Sequence[scalars.Number]) -> tuple[Call, torch.Tensor]:
        table = scalars.to_table(numbers, self.route.rank, self.route.size) if numbers else _EMPTY
        signature = Signature(self.op, NUMBERS, len(numbers), self.layout)
        return Call(ReduceOp.SUM, torch.int64, table.numel(), self.deterministic, signature), table

    def _run(self, call: Call, source: torch.Tensor, out: torch.Tensor) -> None:
        self.route.choose(call, source.device.type)[0].all_reduce(call, source, out)

    def _integer_mean(self, call: Call, tensor: torch.Tensor) -> torch.Tensor:
        """The exact sum, rounded to float64 and divided. 64-bit values are summed in halves."""
        with Preparing(self.route):
            values = tensor.reshape(-1).to(torch.int64, copy=True)
            if tensor.dtype.itemsize == 8:
                high = values >> 32 if tensor.dtype.is_signed else values >> 32 & 0xFFFFFFFF
                values = torch.cat([values & 0xFFFFFFFF, high])
        self._run(call, values, values)

        halves = values.view(2 if tensor.dtype.itemsize == 8 else 1, tensor.numel())
        means = []
        with DefaultFloatMode():
            for low, *upper in zip(*(half.split(BLOCK) for half in halves), strict=True):
                total = low.double() + upper[0].double() * 2.0**32 if upper else low.double()
                means.append(total / self.route.size)
        return torch.cat(means).view(tensor.shape)


class Preparing:
    """Around the work before an exchange. If that raises, tells the peers.

    Otherwise they would wait for this rank, and then pair their call with its next one.
    """

    def __init__(self, route: Route) -> None:
        self._route = route

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if isinstance(error, Exception):
            call = Call(ReduceOp.SUM, torch.int64, 0, False, REFUSAL)
            # This rank's own error is the more useful one, and a lost peer is reported again.
            with contextlib.suppress(AccelError):
                self._route.choose(call, "cpu")[0].all_reduce(call, _EMPTY, _EMPTY)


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


_EMPTY = torch.empty(0, dtype=torch.int64, device="cpu")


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
