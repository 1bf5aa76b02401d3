"""The C++ extension, which may be missing, and what it needs to know about torch."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

import torch
import torch.distributed as dist

from accel import dtypes, numerics, torch_internals
from accel.arguments import is_integer_mean, parse_op
from accel.errors import AccelError
from accel.ops import ReduceOp
from accel.signature import Signature

ReduceInto: TypeAlias = Callable[[ReduceOp, Sequence[torch.Tensor], torch.Tensor], None]

#: Why the extension cannot be used, or None if it can.
missing_reason: str | None = None
try:
    from . import _native
except ImportError as error:
    missing_reason = (
        "accel's C++ extension is not available; on Linux, reinstall accel with a C++17 compiler"
        f" ({error})"
    )


def pick_instruction_set(setting: str) -> str | None:
    """The instruction set that ACCEL_CPU_ISA selects, or None without the extension."""
    if missing_reason:
        return None
    usable = _native.instruction_sets()
    if setting != "auto" and setting not in usable:
        raise AccelError(
            f"ACCEL_CPU_ISA={setting}: this processor cannot run that; use one of"
            f" auto, {', '.join(usable)}"
        )
    return usable[0] if setting == "auto" else setting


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


class TorchTable(NamedTuple):
    """What csrc/tensor_reader.cpp reads, by name."""

    #: Pairs of an op, as a user may spell it, and {dtype: (signature word, kernel, item size)}.
    plans: tuple[tuple[object, dict[torch.dtype, tuple[int, _native.Kernel, int]]], ...]
    dlpack_api: object
    tensor_type: type = torch.Tensor
    parameter_type: type = torch.nn.Parameter
    empty_like: Callable[..., Any] = torch.empty_like
    bump_versions: Callable[..., Any] = torch_internals.bump_versions


@functools.cache
def torch_table(instruction_set: str) -> TorchTable:
    plans = {
        op: {
            dtype: (
                Signature(op, dtypes.NAMES[dtype], 0).pack()[0],
                kernel(instruction_set, dtype, op),
                dtype.itemsize,
            )
            for dtype in (*dtypes.FLOATS, *dtypes.SIGNED, *dtypes.UNSIGNED)
            if not is_integer_mean(dtype, op)
        }
        for op in ReduceOp
    }
    # Matched by identity. String literals are interned; any other spelling takes the general path.
    names = ("sum", "mean", "avg", "max", "min")
    spellings = (
        *ReduceOp,
        *(dist.ReduceOp.SUM, dist.ReduceOp.AVG, dist.ReduceOp.MAX, dist.ReduceOp.MIN),
        *names,
        *(sys.intern(name.upper()) for name in names),
    )
    return TorchTable(
        plans=tuple((spelling, plans[parse_op(spelling)]) for spelling in spellings),
        dlpack_api=getattr(torch.Tensor, "__dlpack_c_exchange_api__", None),
    )
