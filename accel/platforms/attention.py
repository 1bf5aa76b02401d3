"""What an attention backend is given, and what it does. Importing this does not import torch."""

from __future__ import annotations

import abc
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    import torch
    from torch import Tensor


class AttentionCall(NamedTuple):
    """Checked arguments. The tensors are [batch, heads, length, head size], with any strides."""

    q: Tensor
    #: Its heads, and v's, divide q's.
    k: Tensor
    v: Tensor
    #: As in torch, query i then sees keys 0 to i, whatever the lengths.
    is_causal: bool
    scale: float
    #: One float32 on the device, if and only if `out_dtype` is a float8.
    output_scale: Tensor | None
    out_dtype: torch.dtype
    needs_gradient: bool


class AttentionBackend(abc.ABC):
    """One kernel. Of a platform's, the first that takes a call, and is not slower, runs it."""

    name: str

    def unusable_reason(self) -> str | None:
        """Why it can run nothing here, or None. `accel doctor` shows it."""
        return None

    def declines(self, call: AttentionCall) -> str | None:
        """Why it cannot run `call`, or None if it can."""
        return None

    def is_slower(self, call: AttentionCall) -> str | None:
        """Why a later backend is the better choice, unless this one is asked for."""
        return None

    @abc.abstractmethod
    def run(self, call: AttentionCall) -> Tensor:
        """The result in `call.out_dtype`, or else in q's dtype, which accel then quantises."""
