"""The C++ kernels, and what they need to know about torch."""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

import torch

from accel.base import torch_internals
from accel.comm.signature import Signature
from accel.ops import Collective, ReduceOp
from accel.tensors import dtypes, numerics
from accel.tensors.arguments import COMMON_SPELLINGS, is_integer_mean

from . import extension

if not extension.missing_reason:
    from .. import _native

ReduceInto: TypeAlias = Callable[[ReduceOp, Sequence[torch.Tensor], torch.Tensor], None]
_PLAIN_DTYPES = (*dtypes.FLOATS, *dtypes.SIGNED, *dtypes.UNSIGNED)


@functools.cache
def kernel(instruction_set: str, dtype: torch.dtype, op: ReduceOp) -> _native.Kernel:
    return _native.kernel(instruction_set, dtypes.NAMES[dtype], op.name)


def reduce_with(instruction_set: str | None) -> ReduceInto:
    """`numerics.reduce_into`, done by the extension if there is one."""
    if instruction_set is None:
        return numerics.reduce_into

    def reduce_into(op: ReduceOp, parts: Sequence[torch.Tensor], out: torch.Tensor) -> None:
        addresses = [part.data_ptr() for part in parts]
        found = kernel(instruction_set, out.dtype, op)
        _native.reduce(found, addresses, out.data_ptr(), out.nbytes)

    return reduce_into


def copy_bytes(out: torch.Tensor, source: torch.Tensor) -> torch.Tensor:
    """To the start of `out`. Both are contiguous. Unlike `copy_`, it wakes no threads."""
    assert source.nbytes <= out.nbytes
    ctypes.memmove(out.data_ptr(), source.data_ptr(), source.nbytes)
    return out


class TorchTable(NamedTuple):
    """What csrc/tensor_reader.cpp reads, by name."""

    #: Pairs of an op, as a user may spell it, and its plans by dtype.
    plans: tuple[tuple[object, dict[torch.dtype, _native.Plan]], ...]
    dlpack_api: object
    tensor_type: type = torch.Tensor
    parameter_type: type = torch.nn.Parameter
    empty_like: Callable[..., Any] = torch.empty_like
    bump_versions: Callable[..., Any] = torch_internals.bump_versions


@functools.cache
def plan(
    instruction_set: str, collective: Collective, op: ReduceOp, root: int, dtype: torch.dtype
) -> _native.Plan | None:
    """None for a dtype that needs preparing."""
    if dtype not in _PLAIN_DTYPES or is_integer_mean(dtype, op):
        return None
    reduces = collective in (Collective.ALL_REDUCE, Collective.REDUCE_SCATTER)
    kind = (dtypes.NAMES if reduces else dtypes.PLAIN_NAMES)[dtype]
    word, _ = Signature(op, kind, 0, root=root, collective=collective).pack()
    return word, kernel(instruction_set, dtype, op), dtype.itemsize


@functools.cache
def torch_table(instruction_set: str) -> TorchTable:
    plans = {
        op: {
            dtype: found
            for dtype in _PLAIN_DTYPES
            if (found := plan(instruction_set, Collective.ALL_REDUCE, op, 0, dtype))
        }
        for op in ReduceOp
    }
    return TorchTable(
        plans=tuple((spelling, plans[op]) for spelling, op in COMMON_SPELLINGS),
        dlpack_api=getattr(torch.Tensor, "__dlpack_c_exchange_api__", None),
    )
