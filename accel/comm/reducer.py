"""What a reducer is given, and what it does."""

from __future__ import annotations

import abc
from collections.abc import Callable, Collection, Sequence
from typing import TYPE_CHECKING, NamedTuple, TypeAlias

from ..errors import PlatformError
from ..ops import Collective

if TYPE_CHECKING:
    import torch

    from ..ops import ReduceOp
    from ..tensors.norm import Norm
    from .signature import Signature
    from .transfers import SequenceSpec, Transfers

FastPath: TypeAlias = Callable[[object, object, object, bool], "torch.Tensor | None"]
FastPathInto: TypeAlias = "Callable[[Collective, ReduceOp, int, torch.Tensor, torch.Tensor], bool]"
FastPathNorm: TypeAlias = "Callable[[torch.Tensor, Norm, torch.Tensor, torch.Tensor], bool | None]"

#: The names of the methods of a reducer that runs every collective.
METHODS = tuple(dict.fromkeys(collective.method for collective in Collective))


class Call(NamedTuple):
    """One collective, in the form that reducers serve.

    `op` and `dtype` are those of the arithmetic: complex values arrive as pairs of reals, bool as
    uint8, and an integer MEAN as an int64 SUM. What is only moved arrives as uint8. `numel` is the
    source's. Every field is the same on all ranks of a correct program, so a reducer may decline on
    any of them.
    """

    op: ReduceOp
    dtype: torch.dtype
    numel: int
    deterministic: bool
    #: What the user asked for. Reducers that check agreement compare this between ranks.
    signature: Signature
    #: What the call names: "fp", which comes with `deterministic`, or a lossy codec.
    codec: str | None = None
    collective: Collective = Collective.ALL_REDUCE
    #: Whether the tensor holds several of the user's, whose values a codec must not mix.
    is_packed: bool = False

    @property
    def root(self) -> int:
        """The rank that a broadcast is from."""
        return self.signature.root

    @property
    def is_lossy(self) -> bool:
        return self.codec is not None and not self.deterministic


class Reducer(abc.ABC):
    """One way to reduce, on one group. The first reducer that does not decline a call runs it."""

    name: str

    #: The methods that it has. It is not offered other collectives.
    collectives: Collection[str] = ("all_reduce",)

    #: For a platform's first reducer. `fast_path(data, op, deterministic, in_place)` checks and
    #: runs a common call from the user's raw arguments, or returns None having done nothing. It is
    #: offered any device's tensors, and unlike the methods it is called outside the group's lock.
    fast_path: FastPath | None = None
    #: Likewise for the other collectives: `fast_path_into(collective, op, root, source, out)` takes
    #: unchecked tensors of the plain types, and returns whether it ran the call.
    fast_path_into: FastPathInto | None = None
    #: Likewise for `all_reduce_rms_norm`, of the right shapes and dtypes. It returns None, or else
    #: whether it was fused. Private.
    fast_path_norm: FastPathNorm | None = None

    #: Whether it declines every call that names no codec. Then the next one's fast path is used.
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

    def reduce_scatter(self, call: Call, source: torch.Tensor, out: torch.Tensor) -> None:
        """`source` has a part the size of `out` for each rank. `out` may be this rank's."""
        raise NotImplementedError

    def all_gather(self, call: Call, source: torch.Tensor, out: torch.Tensor) -> None:
        """`out` has a part the size of `source` for each rank. `source` may be this rank's."""
        raise NotImplementedError

    def broadcast(self, call: Call, source: torch.Tensor, out: torch.Tensor) -> None:
        """From `call.root`, in place: `out` is `source`."""
        raise NotImplementedError

    def fuses(self, call: Call, width: int) -> bool:
        """Whether it takes that SUM and a norm of its rows. All ranks ask together. Private."""
        return False

    def all_reduce_rms_norm(
        self, call: Call, source: torch.Tensor, norm: Norm, out: torch.Tensor, total: torch.Tensor
    ) -> None:
        """Of contiguous tensors. `out` and `total` get what `norm.apply` returns."""
        raise NotImplementedError

    def transfers(self, spec: SequenceSpec) -> Transfers | None:
        """Its own way to serve a sequence-parallel matmul. All ranks ask together. Private."""
        return None

    def run(self, call: Call, source: torch.Tensor, out: torch.Tensor) -> None:
        getattr(self, call.collective.method)(call, source, out)

    def close(self) -> None:  # noqa: B027 - most reducers hold nothing
        """Frees what the reducer holds, without waiting for other ranks."""


def choose(call: Call, reducers: Sequence[Reducer]) -> tuple[Reducer, dict[str, str]]:
    """The first that accepts `call`, and why each before it declined."""
    declined: dict[str, str] = {}
    for reducer in reducers:
        if call.collective.method not in reducer.collectives or not reducer.concerns(call):
            continue
        reason = reducer.declines(call)
        if reason is None:
            return reducer, declined
        declined[reducer.name] = reason
    reasons = [f"{name}: {reason}" for name, reason in declined.items()]
    raise PlatformError("; ".join([f"no reducer can run {call.signature}", *reasons]))
