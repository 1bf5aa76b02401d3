"""The vendor's own all-reduce, and the little that it takes to make it mean what the CPU's does."""

import torch
import torch.distributed as dist

from .. import dtypes, numerics, torch_internals
from ..arguments import COMMON_SPELLINGS
from ..ops import ReduceOp
from ..reducer import Call, Reducer
from .terms import Terms

_TORCH_OPS = {
    ReduceOp.SUM: dist.ReduceOp.SUM,
    # Not AVG, which multiplies by a rounded reciprocal before it adds.
    ReduceOp.MEAN: dist.ReduceOp.SUM,
    ReduceOp.MAX: dist.ReduceOp.MAX,
    ReduceOp.MIN: dist.ReduceOp.MIN,
}


class LibraryReducer(Reducer):
    def __init__(self, terms: Terms) -> None:
        self.name = terms.platform.dist_backend
        self._terms = terms
        self._device_type = terms.platform.device_type
        self._dtypes = {getattr(torch, name) for name in terms.platform.library_dtypes}
        self._options = {op: torch_internals.all_reduce_options(_TORCH_OPS[op]) for op in ReduceOp}
        #: By the op's identity and the dtype: the calls that need no other dtype on the way.
        self._plain = {
            (id(spelling), dtype): op
            for spelling, op in COMMON_SPELLINGS
            for dtype in self._dtypes
            if _carrier(dtype, op) is dtype and (dtype.is_floating_point or op is not ReduceOp.MEAN)
        }
        if terms.obstacle is None:
            self.shortcut = self._run_if_plain

    def declines(self, call: Call) -> str | None:
        if self._terms.obstacle or not call.numel:
            return self._terms.obstacle
        for dtype in (call.dtype, _carrier(call.dtype, call.op)):
            if dtype not in self._dtypes:
                return f"it has no exact {call.op.name} of {dtypes.PLAIN_NAMES[call.dtype]}"
        if call.deterministic and call.dtype.is_floating_point:
            return "its order and rounding are its own, and the call is deterministic"
        return None

    def all_reduce(self, call: Call, source: torch.Tensor, out: torch.Tensor) -> None:
        if not call.numel:
            return
        op, carrier = call.op, _carrier(call.dtype, call.op)
        # Inference mode lets this write to any tensor, as the CPU's reducers do.
        with torch.inference_mode():
            if carrier is call.dtype:
                self._reduce(out if out is source else out.copy_(source), op)
            elif carrier.is_floating_point:
                out.copy_(self._reduce(source.to(carrier), op))
            else:
                values = source.to(dtypes.accumulator(call.dtype))
                limits = torch.iinfo(carrier)
                keys = _reorder(values.view(carrier))
                keys.masked_fill_(values.isnan(), limits.max if op is ReduceOp.MAX else limits.min)
                out.copy_(_reorder(self._reduce(keys, op)).view(values.dtype))

    def _reduce(self, tensor: torch.Tensor, op: ReduceOp) -> torch.Tensor:
        work = self._terms.group.allreduce([tensor], self._options[op])
        if work is not None:
            work.wait()
        if op is ReduceOp.MEAN:
            tensor.div_(numerics.divisor(self._terms.route.size, tensor))
        return tensor

    def _run_if_plain(
        self, data: object, spelling: object, deterministic: object, in_place: bool
    ) -> torch.Tensor | None:
        if type(data) is not torch.Tensor or torch.compiler.is_dynamo_compiling():
            return None
        op = self._plain.get((id(spelling), data.dtype))
        if deterministic is None:
            deterministic = torch.are_deterministic_algorithms_enabled()
        if op is None or deterministic is not False or not _is_plain(data, self._device_type):
            return None
        if not in_place:
            return self._reduce(data.clone(), op)
        if op is ReduceOp.MEAN and data.is_inference():  # only inference mode may divide it
            return None
        self._reduce(data, op)
        torch_internals.bump_versions((data,))
        return data


def _is_plain(tensor: torch.Tensor, device_type: str) -> bool:
    try:
        address = tensor.data_ptr()
    except RuntimeError:  # sparse, or wrapped by vmap
        return False
    return (
        tensor.device.type == device_type
        and tensor.is_contiguous()
        and not (tensor.requires_grad or tensor.is_nested or tensor.is_neg())
        # A view of freed storage has its offset for an address, and an empty tensor has none.
        and address != tensor.storage_offset() * tensor.itemsize
        and tensor.numel() > 0
    )


def _carrier(dtype: torch.dtype, op: ReduceOp) -> torch.dtype:
    """The dtype in which the library is given the values."""
    if not dtype.is_floating_point or op is ReduceOp.SUM:
        return dtype
    wide = dtypes.accumulator(dtype)
    if op is ReduceOp.MEAN:
        # The sum must not overflow where the mean would not. bfloat16 has float32's range.
        return dtype if dtype is torch.bfloat16 else wide
    # Libraries drop NaN from a maximum of floats, so they compare integers.
    return dtypes.SIGNED_OF_SIZE[wide.itemsize]


def _reorder(bits: torch.Tensor) -> torch.Tensor:
    """Between floats' bits and integers in the floats' order, either way. Both ends are NaN."""
    return torch.where(bits < 0, bits ^ torch.iinfo(bits.dtype).max, bits)
