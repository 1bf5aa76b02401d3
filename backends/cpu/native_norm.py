"""The C++ kernel for a residual add, an RMSNorm and its quantisation."""

import functools

import torch
from torch import Tensor

from accel import dtypes
from accel.norm import Norm
from accel.ops import Collective, ReduceOp
from accel.signature import Signature

from . import _native, native


def job(instruction_set: str, norm: Norm, out: Tensor, total: Tensor) -> "_native.NormJob":
    residual = 0 if norm.residual is None else norm.residual.data_ptr()
    return (
        _kernel(instruction_set, total.dtype, out.dtype),
        (total.data_ptr(), residual, norm.weight.data_ptr(), out.data_ptr()),
        (total.numel() // norm.width, norm.width),
        norm.eps,
        1.0 if norm.scale is None else norm.scale.item(),
        norm.rounds_first,
    )


def add_rms_norm(instruction_set: str, total: Tensor, norm: Norm) -> tuple[Tensor, Tensor]:
    out = torch.empty_like(total, dtype=norm.out_dtype)
    _native.add_rms_norm(job(instruction_set, norm, out, total))
    return out, total


@functools.lru_cache
def plan(
    instruction_set: str, dtype: torch.dtype, out: torch.dtype, width: int
) -> "_native.NormPlan":
    kind = Collective.ALL_REDUCE_RMS_NORM
    word, _ = Signature(ReduceOp.SUM, dtypes.NAMES[dtype], 0, width, collective=kind).pack()
    sums = word, native.kernel(instruction_set, dtype, ReduceOp.SUM), dtype.itemsize
    return sums, _kernel(instruction_set, dtype, out), width


@functools.cache
def _kernel(instruction_set: str, dtype: torch.dtype, out: torch.dtype) -> "_native.NormKernel":
    return _native.norm_kernel(instruction_set, dtypes.PLAIN_NAMES[dtype], dtypes.PLAIN_NAMES[out])
