"""What a reducer is given, and what it does."""

from __future__ import annotations

import abc
from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple, TypeAlias

if TYPE_CHECKING:
    import torch

    from .ops import ReduceOp
    from .signature import Signature

Shortcut: TypeAlias = Callable[[object, object, object, bool], "torch.Tensor | None"]


class Call(NamedTuple):
    """One reduction, in the form that reducers serve.

    `op` and `dtype` are those of the arithmetic: complex values arrive as pairs of reals, bool as
    uint8, and an integer MEAN as an int64 SUM. Every field is the same on all ranks of a correct
    program, so a reducer may decline on any of them.
    """

    op: ReduceOp
    dtype: torch.dtype
    numel: int
    deterministic: bool
    #: What the user asked for. Reducers that check agreement compare this between ranks.
    signature: Signature
    #: What the call names: "fp", which comes with `deterministic`, or a lossy codec.
    codec: str | None = None

    @property
    def is_lossy(self) -> bool:
        return self.codec is not None and not self.deterministic


class Reducer(abc.ABC):
    """One way to reduce, on one group. The first reducer that does not decline a call runs it."""

    name: str

    #: For a platform's first reducer. `shortcut(data, op, deterministic, in_place)` checks and runs
    #: a common call from the user's raw arguments, or returns None having done nothing. It is
    #: offered any device's tensors, and unlike the methods it is called outside the group's lock.
    shortcut: Shortcut | None = None

    #: Whether it declines every call that names no codec. Then the next reducer's shortcut is used.
    leaves_plain_calls = False

    def concerns(self, call: Call) -> bool:
        """Whether it is for such calls at all. If not, it is passed over without a reason."""
        return not call.is_lossy

    def codec_for(self, call: Call) -> str | None:
        """The codec with which it would run `call`, if any."""
        return None

    def declines(self, call: Call) -> str | None:
        """Why this reducer will not run `call`, or None if it will."""
        return None

    @abc.abstractmethod
    def all_reduce(self, call: Call, source: torch.Tensor, out: torch.Tensor) -> None:
        """Reduces flat, contiguous `source` into `out`: the same tensor, or a disjoint one."""

    def close(self) -> None:  # noqa: B027 - most reducers hold nothing
        """Frees what the reducer holds, without waiting for other ranks."""
