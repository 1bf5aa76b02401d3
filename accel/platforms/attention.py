"""The interface that an attention backend implements. Importing this does not import torch."""

from __future__ import annotations

import abc
from collections.abc import Callable, Collection
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    import torch
    from torch import Tensor


class AttentionCall(NamedTuple):
    """The validated arguments of one `accel.attention` call, as a backend receives them.

    `q`, `k` and `v` have the shape [batch, heads, length, head size], and may have any strides.
    """

    q: Tensor
    #: `k` and `v` have the same number of heads, which divides the number in `q`.
    k: Tensor
    v: Tensor
    #: If true, query i attends to keys 0 to i, even if `q` and `k` differ in length, as in torch.
    is_causal: bool
    #: The factor for the scores before the softmax. The default has already been filled in.
    scale: float
    #: What to divide the result by when quantising it: a one-element float32 tensor on the device
    #: of `q`. None unless `out_dtype` is a float8.
    output_scale: Tensor | None
    out_dtype: torch.dtype
    #: Whether autograd must be able to differentiate the result.
    needs_gradient: bool
    #: Only for a backend with the feature "mask". It has four dimensions, and broadcasts to [batch,
    #: heads, queries, keys]. Either True keeps a key, or it is added to the scores. A query that
    #: sees no key gives zeros. `is_causal` is then false.
    attn_mask: Tensor | None = None
    #: Only for a backend with the feature "float8_cache". If one is set, `k` or `v` is a float8
    #: tensor, to be multiplied by it. Each is like `output_scale`.
    k_scale: Tensor | None = None
    v_scale: Tensor | None = None
    #: Whether `torch.func` or forward-mode autograd is at work, which only torch's operations obey.
    is_transformed: bool = False


def widened(call: AttentionCall) -> AttentionCall:
    """Returns `call` with float8 keys and values in q's dtype, for a kernel that needs that."""
    if call.k_scale is None and call.v_scale is None:
        return call
    from .fp8 import dequantize

    k, v = (
        dequantize(*pair, call.q.dtype) for pair in ((call.k, call.k_scale), (call.v, call.v_scale))
    )
    return call._replace(k=k, v=v, k_scale=None, v_scale=None)


def additive_mask(call: AttentionCall) -> Tensor | None:
    """Returns the call's mask as the values that are added to the scores."""
    mask = call.attn_mask
    if mask is None or mask.is_floating_point():
        return mask
    return call.q.new_zeros(()).masked_fill(~mask, float("-inf"))


class AttentionBackend(abc.ABC):
    """One implementation of `accel.attention`. A subclass sets `name` and implements `run`.

    accel tries a platform's backends in order. It runs the first for which `unusable_reason`,
    `declines` and `is_slower` all return None, as they do by default. Add a backend with
    `accel.register_attention_backend`, or return it from `Platform.attention_backends`.
    """

    #: The lower-case name that selects it in `backend=` and ACCEL_ATTENTION_BACKEND.
    name: str
    #: The calls that it is offered besides the plain ones: "mask", "float8_cache", "torch.func".
    features: Collection[str] = ()
    #: Whether its answers depend only on the arguments' traits (see `tensors/traits.py`) and on
    #: torch's switches. accel then does not ask again.
    _is_steady = False

    def unusable_reason(self) -> str | None:
        """Returns why this backend cannot run at all on this machine, or None if it can.

        accel calls this for each attention call, so keep it cheap. `accel doctor` shows the reason.
        """
        return None

    def declines(self, call: AttentionCall) -> str | None:
        """Returns why this backend cannot run `call`, or None if it can."""
        return None

    def is_slower(self, call: AttentionCall) -> str | None:
        """Returns why a later backend would be faster for `call`, or None to run it on this one.

        Despite a reason, this backend runs if the user forces it or if no other backend can.
        """
        return None

    @abc.abstractmethod
    def run(self, call: AttentionCall) -> Tensor:
        """Computes attention, and returns a new tensor of shape [batch, heads, length, head size].

        The head size is that of `call.v`. Either return `call.out_dtype`, having applied any
        `call.output_scale`, or return the dtype of `call.q` and let accel quantise the result.
        """

    def _prepare(self, call: AttentionCall) -> Callable[[AttentionCall], list[Tensor]] | None:
        """Returns a function that gives the finished result of calls like `call`, or None.

        Unlike `run`, it may be asked for NVFP4, and then gives the two results of `nvfp4.encode`.
        """
        return None
