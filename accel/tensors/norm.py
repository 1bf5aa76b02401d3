"""Implements the residual add, RMSNorm and quantisation after an all-reduce, in plain torch."""

import enum
from typing import NamedTuple, TypeAlias

import torch
from torch import Tensor
from torch.nn import functional

from . import dtypes, float8

#: The dtypes that the fused norm kernels support.
DTYPES = (torch.float16, torch.bfloat16, torch.float32)
#: A norm's result: a tensor, or for NVFP4 the pair of `nvfp4.encode`.
Normed: TypeAlias = Tensor | tuple[Tensor, Tensor]


class Weighting(enum.IntEnum):
    """How a norm applies its weight. `csrc/kernels.h` has the same numbers."""

    #: It multiplies in float32, and then rounds, as torch's norm does.
    PLAIN = 0
    #: It rounds to the input's dtype before it multiplies, as in Llama and T5.
    ROUNDS_FIRST = 1
    #: As PLAIN, but it multiplies by one plus the weight, as in Gemma.
    ADDS_ONE = 2


class Norm(NamedTuple):
    """The validated arguments of a residual add, an RMSNorm and an optional float8 quantisation.

    All tensors are contiguous, and on the same device as the all-reduce's result.
    """

    weight: Tensor
    eps: float
    residual: Tensor | None
    #: The quantisation scale, a one-element float32 tensor. None unless `out_dtype` is a float8,
    #: or NVFP4, which only a reducer that `fuses_nvfp4` is asked for.
    scale: Tensor | None
    out_dtype: torch.dtype
    weighting: int = Weighting.PLAIN

    @property
    def width(self) -> int:
        return self.weight.shape[0]

    def apply(self, total: Tensor) -> tuple[Tensor, Tensor]:
        """Adds the residual to `total`, an all-reduce's result. Returns (norm of that sum, sum)."""
        total = total if self.residual is None else total + self.residual
        if self.weighting == Weighting.ADDS_ONE:
            normed = self._normed(total.float(), self.weight.float() + 1)
            return self.quantize(normed.to(total.dtype)), total
        if self.weighting == Weighting.ROUNDS_FIRST:
            return self.quantize(self._normed(total, None) * self.weight), total
        return self.quantize(self._normed(total, self.weight)), total

    def quantize(self, normed: Tensor) -> Tensor:
        return normed if self.scale is None else float8.quantize(normed, self.scale, self.out_dtype)

    def _normed(self, total: Tensor, weight: Tensor | None) -> Tensor:
        if not torch.compiler.is_compiling():
            return functional.rms_norm(total, [self.width], weight, self.eps)
        # Written out because, on CUDA, torch 2.11 cannot compile `rms_norm` with a dynamic width.
        wide = total.to(dtypes.accumulator(total.dtype))
        normed = wide * (wide.square().mean(-1, keepdim=True) + self.eps).rsqrt()
        return (normed if weight is None else normed * weight).to(total.dtype)
