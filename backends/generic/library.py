"""Runs collectives with the vendor's library, such as NCCL, with the same meaning as on the CPU.

Used as it is, a library drops NaN from MAX and MIN, and may overflow in a float16 MEAN. So some
values are converted to another dtype, called the carrier, which the library reduces in their place.
"""

from collections.abc import Collection

import torch

from accel.base import c10d_internals
from accel.comm.reducer import METHODS, Call, Prepared, Reducer
from accel.comm.transfers import InBackground, SequenceSpec, Transfers
from accel.ops import ReduceOp
from accel.tensors import dtypes, numerics
from accel.tensors.arguments import TORCH_OPS, is_integer_mean

from .group_config import GroupConfig
from .ordered import OrderedReducer

#: The smallest per-rank part of a sequence that is sent on a side stream. Below it, switching
#: streams costs more time than the overlap saves.
MIN_PART_BYTES = 1 << 20


class LibraryReducer(Reducer):
    """Calls the group's torch.distributed backend, and declines what that would get wrong."""

    collectives = METHODS

    def __init__(self, config: GroupConfig, gaps: Collection[tuple[str, ReduceOp]] = ()) -> None:
        """`gaps` has the pairs of one of `library_dtypes` and an op that this group lacks."""
        platform, self._size = config.platform, config.comm.size
        self.name = platform.dist_backend
        self._backend, self._unusable_reason = config.backend, config.unusable_reason
        self._device_type, self._ordered = platform.device_type, OrderedReducer(config)
        self._options = {op: c10d_internals.all_reduce_options(TORCH_OPS[op]) for op in ReduceOp}
        # The library's AVG multiplies by 1 / size, which is exact only if the size is a power of
        # two. For other sizes, or without AVG, MEAN is a SUM followed by a division here.
        self._divides = not platform.library_averages or self._size.bit_count() > 1
        if self._divides:
            self._options[ReduceOp.MEAN] = self._options[ReduceOp.SUM]

        reducible = {getattr(torch, name) for name in platform.library_dtypes}
        #: The carrier dtype for each (dtype, op) that the library can reduce.
        self._carriers = {
            (dtype, op): carrier
            for dtype in reducible
            for op in ReduceOp
            if (carrier := _carrier(dtype, op)) in reducible
            and not is_integer_mean(dtype, op)
            and (dtypes.PLAIN_NAMES[carrier], op) not in gaps
        }
        self.fast_path_preparer = self._prepare
        if config.unusable_reason is None:
            self.swap_parts = lambda source, out: c10d_internals.all_to_all(
                config.backend, out, source
            )

    def declines(self, call: Call) -> str | None:
        if self._unusable_reason or not call.numel or not call.collective.reduces:
            return self._unusable_reason
        if (call.dtype, call.op) not in self._carriers:
            return f"it cannot compute a correct {call.op.name} of {dtypes.PLAIN_NAMES[call.dtype]}"
        if call.deterministic and call.dtype.is_floating_point:
            return "the call is deterministic, but the library chooses its own order and rounding"
        return None

    def all_reduce(self, call: Call, source: torch.Tensor, out: torch.Tensor) -> None:
        if call.numel:
            # Inference mode allows writing to any tensor, even an inference tensor, as the CPU's
            # reducers can.
            with torch.inference_mode():
                self._reduce(source, call.op, self._carriers[call.dtype, call.op], out)

    def reduce_scatter(self, call: Call, source: torch.Tensor, out: torch.Tensor) -> None:
        if not call.numel:
            return
        op, carrier = call.op, self._carriers[call.dtype, call.op]
        with torch.inference_mode():
            part = out if carrier is call.dtype else out.new_empty(out.numel(), dtype=carrier)
            theirs = self._options[op].reduceOp
            c10d_internals.reduce_scatter(self._backend, part, _carry(source, op, carrier), theirs)
            if op is ReduceOp.MEAN and self._divides:
                part.div_(numerics.divisor(self._size, part))
            if part is not out:
                out.copy_(_restore(part, call.dtype))

    def all_gather(self, call: Call, source: torch.Tensor, out: torch.Tensor) -> None:
        if call.numel:
            with torch.inference_mode():
                c10d_internals.all_gather(self._backend, out, source)

    def broadcast(self, call: Call, source: torch.Tensor, out: torch.Tensor) -> None:
        if call.numel:
            with torch.inference_mode():
                c10d_internals.broadcast(self._backend, out, call.root)

    def transfers(self, spec: SequenceSpec) -> Transfers | None:
        if self._unusable_reason or (spec.dtype, ReduceOp.SUM) not in self._carriers:
            return None
        overlaps = spec.fuse and spec.part_bytes >= MIN_PART_BYTES
        return (OnSideStream if overlaps else LibraryTransfers)(spec, self._ordered)

    def _prepare(self, call: Call, source: torch.Tensor) -> "Prepared | None":
        op, carrier = call.op, self._carriers[call.dtype, call.op]
        return lambda data, in_place: self._reduce(data, op, carrier, data if in_place else None)

    def _reduce(
        self, source: torch.Tensor, op: ReduceOp, carrier: torch.dtype, out: torch.Tensor | None
    ) -> torch.Tensor:
        """All-reduces `source` into `out`, or into a new tensor if `out` is None. Returns it."""
        dtype = source.dtype
        if carrier is dtype:
            if out is not source:
                out = source.clone() if out is None else out.copy_(source)
            return self._reduce_carried(out, op)

        result = _restore(self._reduce_carried(_carry(source, op, carrier), op), dtype)
        return result.to(dtype) if out is None else out.copy_(result)

    def _call_library(self, tensor: torch.Tensor, op: ReduceOp) -> None:
        work = self._backend.allreduce([tensor], self._options[op])
        if work is not None:
            work.wait()

    def _reduce_carried(self, tensor: torch.Tensor, op: ReduceOp) -> torch.Tensor:
        self._call_library(tensor, op)
        if op is ReduceOp.MEAN and self._divides:
            tensor.div_(numerics.divisor(self._size, tensor))
        return tensor


class LibraryTransfers(Transfers):
    """Moves the data of sequence-parallel matmuls on the caller's stream, without any overlap.

    The library's own sums have no fixed order, so it only moves bytes. `OrderedReducer` adds them.
    """

    def __init__(self, spec: SequenceSpec, ordered: OrderedReducer) -> None:
        super().__init__(spec)
        self._ordered = ordered

    def _reduce_scatter(self, addends: torch.Tensor, out: torch.Tensor) -> None:
        self._ordered.reduce_scatter(self._sums.call_for(addends), addends.view(-1), out.view(-1))


class OnSideStream(LibraryTransfers, InBackground):
    """Runs the transfers on a side stream, so that they overlap the matmuls."""


def _carrier(dtype: torch.dtype, op: ReduceOp) -> torch.dtype:
    """Returns the dtype in which the library should reduce values of `dtype` with `op`."""
    if not dtype.is_floating_point or op is ReduceOp.SUM:
        return dtype
    wide = dtypes.accumulator(dtype)
    if op is ReduceOp.MEAN:
        # Widen, so that the sum does not overflow when the mean would fit. bfloat16 already has the
        # range of float32.
        return dtype if dtype is torch.bfloat16 else wide
    # Libraries ignore NaN in a float MAX or MIN, so they are given integer keys to compare instead.
    return dtypes.SIGNED_OF_SIZE[wide.itemsize]


def _carry(values: torch.Tensor, op: ReduceOp, carrier: torch.dtype) -> torch.Tensor:
    """Converts `values` to the dtype `carrier`. Returns `values` itself if it has that dtype.

    For MAX and MIN, floats become integer keys that sort in the same order. NaN becomes the key
    that wins every comparison, so it reaches the result.
    """
    if carrier is values.dtype:
        return values
    wide = values.to(dtypes.accumulator(values.dtype))
    if carrier is wide.dtype:
        return wide
    keys, limits = _reorder(wide.view(carrier)), torch.iinfo(carrier)
    return keys.masked_fill_(wide.isnan(), limits.max if op is ReduceOp.MAX else limits.min)


def _restore(carried: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """Converts integer keys from `_carry` back to floats, and returns floats unchanged.

    The result may be wider than `dtype`. The caller rounds it.
    """
    is_keys = not carried.is_floating_point()
    return _reorder(carried).view(dtypes.accumulator(dtype)) if is_keys else carried


def _reorder(bits: torch.Tensor) -> torch.Tensor:
    """Maps the bits of floats to integers that sort like the floats. It is its own inverse.

    The smallest and the largest integer both correspond to a NaN.
    """
    return torch.where(bits < 0, bits ^ torch.iinfo(bits.dtype).max, bits)
