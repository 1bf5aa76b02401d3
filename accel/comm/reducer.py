"""Defines `Reducer`, one implementation of the collectives, and `Call`, which describes a call.

docs/vendors.md explains how to add a reducer.
"""

from __future__ import annotations

import abc
from collections.abc import Callable, Collection, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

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
FastPathNumbers: TypeAlias = "Callable[[Collective, ReduceOp, int, list[Any]], list[Any] | None]"

#: Runs a prepared all-reduce on a tensor, in place or not, and returns the result.
Prepared: TypeAlias = "Callable[[torch.Tensor, bool], torch.Tensor]"

#: The names of the public collective methods. A reducer with them all sets `collectives` to this.
METHODS = ("all_reduce", "reduce_scatter", "all_gather", "broadcast")


class Call(NamedTuple):
    """Describes one call of a collective to a reducer.

    `op` and `dtype` describe the arithmetic that the reducer must do, which may differ from what
    the user passed. Complex values arrive as pairs of reals, bool as uint8, and an integer MEAN as
    an int64 SUM. The data of an all-gather or a broadcast arrives as uint8. `numel` is the number
    of elements in `source`.

    In a correct program, every field is the same on all ranks. So a reducer may decline a call
    because of any field, and all ranks will decide alike.
    """

    op: ReduceOp
    dtype: torch.dtype
    numel: int
    deterministic: bool
    #: The call as the user made it. Reducers that detect mismatched calls compare this between
    #: ranks.
    signature: Signature
    #: The codec that the caller named, if any: a lossy one, or "fp", which implies `deterministic`.
    codec: str | None = None
    collective: Collective = Collective.ALL_REDUCE
    #: Whether `source` is several of the user's tensors packed together. A lossy codec must not be
    #: used then, because it would scale values of different tensors together.
    is_packed: bool = False

    @property
    def root(self) -> int:
        """Returns the group rank that sends a broadcast."""
        return self.signature.root

    @property
    def is_lossy(self) -> bool:
        return self.codec is not None and not self.deterministic


class Reducer(abc.ABC):
    """One implementation of the collectives for one group, such as shared memory or NCCL.

    accel offers each call to the group's reducers in order, and the first that does not decline it
    runs it. To write a reducer, set `name`, implement `all_reduce`, and override `declines`. The
    tensors that the collective methods receive are flat and contiguous.

    The collective methods may be called from different threads, but only one at a time, because the
    caller holds the turn of the group's call queue. The fast paths may be called without it.
    """

    #: The name that `accel.explain` reports.
    name: str

    #: The names of the collective methods that the reducer implements. It is offered no others.
    collectives: Collection[str] = ("all_reduce",)

    #: An optional fast path for all-reduce. `fast_path(data, op, deterministic, in_place)` takes
    #: the user's raw arguments, which may be tensors on any device. It checks and runs a common
    #: call and returns the result, or returns None having done nothing. Of a platform's reducers,
    #: accel uses the fast paths of only the first that sets this one. `in_place` may also be
    #: `fast_path.AS_TORCH`.
    fast_path: FastPath | None = None
    #: The fast path for the other collectives. `fast_path_into(collective, op, root, source, out)`
    #: takes unchecked tensors whose types are in `PLAIN_TYPES`, and returns whether it ran the
    #: call.
    fast_path_into: FastPathInto | None = None
    #: The fast path for `all_reduce_rms_norm`, whose shapes and dtypes have been checked. It
    #: returns None if it did nothing, and otherwise whether it used a fused kernel. Not public API.
    fast_path_norm: FastPathNorm | None = None
    #: The fast path for Python numbers, and for a barrier, which has none. It takes the collective,
    #: the op, the signature's layout and a list of unchecked values. It returns the results, or
    #: None if it did nothing. Not public API.
    fast_path_numbers: FastPathNumbers | None = None

    #: Given an accepted all-reduce and its flat source, returns a function that runs that call on
    #: any contiguous tensor like the source, or None. See `prepared.py`. Not public API.
    fast_path_preparer: Callable[[Call, torch.Tensor], Prepared | None] | None = None

    #: `swap_parts(source, out)` is an all-to-all of equal parts of bytes. Not public API.
    swap_parts: Callable[[torch.Tensor, torch.Tensor], None] | None = None

    #: Returns this rank's bytes of new memory that the other ranks can reach, if the reducer has
    #: such memory. All ranks call it together. Not public API.
    allocate: Callable[[int], torch.Tensor] | None = None

    #: Whether its fused norm can write NVFP4, for which `out` is a pair. Not public API.
    fuses_nvfp4 = False

    #: Whether the reducer declines every call that names no codec. If so, a later reducer's fast
    #: path runs without asking this reducer first.
    leaves_plain_calls = False

    def concerns(self, call: Call) -> bool:
        """Returns whether the reducer is meant for this kind of call at all.

        If not, accel skips it, and `accel.explain` lists no reason. The default skips calls that
        name a lossy codec.
        """
        return not call.is_lossy

    def codec_for(self, call: Call) -> str | None:
        """Returns the codec with which the reducer would run `call`, or None if it uses none."""
        return None

    def declines(self, call: Call) -> str | None:
        """Returns why this reducer will not run `call`, or None if it will."""
        return None

    @abc.abstractmethod
    def all_reduce(self, call: Call, source: torch.Tensor, out: torch.Tensor) -> None:
        """Reduces `source` into `out`. They are either the same tensor or do not overlap."""

    def reduce_scatter(self, call: Call, source: torch.Tensor, out: torch.Tensor) -> None:
        """Reduces `source` across the ranks, and writes this rank's part of the result to `out`.

        `source` has one part per rank, each the size of `out`. `out` may be this rank's part of it.
        """
        raise NotImplementedError

    def all_gather(self, call: Call, source: torch.Tensor, out: torch.Tensor) -> None:
        """Writes every rank's `source` to `out`, in rank order.

        `out` has one part per rank, each the size of `source`. `source` may be this rank's part.
        """
        raise NotImplementedError

    def broadcast(self, call: Call, source: torch.Tensor, out: torch.Tensor) -> None:
        """Broadcasts from the rank `call.root`, in place: `out` is `source`."""
        raise NotImplementedError

    def all_to_all(
        self, signature: Signature, sends: Sequence[torch.Tensor], receives: Sequence[torch.Tensor]
    ) -> bool:
        """Copies `sends[peer]` to `receives[this rank]` on each peer. Not public API.

        The parts are uint8, of any sizes. Returns False on all ranks, having written nothing, if
        any two disagree on a part's size. Only the CPU's reducers implement this.
        """
        raise NotImplementedError

    def reduce_numbers(self, op: ReduceOp, layout: int, numbers: list[Any]) -> list[Any] | None:
        """Does what `fast_path_numbers` does, for a call that holds the turn. Not public API."""
        return None

    def fuses(self, call: Call, width: int) -> bool:
        """Returns whether the reducer can fuse `call`, a SUM, with a norm over rows of `width`.

        All ranks call this together, so it may communicate. Not public API.
        """
        return False

    def all_reduce_rms_norm(
        self, call: Call, source: torch.Tensor, norm: Norm, out: Any, total: torch.Tensor
    ) -> None:
        """Runs a fused all-reduce and norm that `fuses` has accepted. Not public API.

        The tensors are contiguous, but need not be flat. `out` and `total` receive the two results
        that `norm.apply` would return for the all-reduced `source`.
        """
        raise NotImplementedError

    def prepare_norm(
        self, source: torch.Tensor, norm: Norm, out: Any, total: torch.Tensor
    ) -> Callable[..., None] | None:
        """Returns a function that repeats an `all_reduce_rms_norm` on tensors like these, or None.

        It takes the source, residual, weight, scale, result, block scales and total. Not public.
        """
        return None

    def transfers(self, spec: SequenceSpec) -> Transfers | None:
        """Returns the reducer's own transfers for a sequence-parallel matmul, or None.

        All ranks call this together, so it may communicate. Not public API.
        """
        return None

    def run(self, call: Call, source: torch.Tensor, out: torch.Tensor) -> None:
        getattr(self, call.collective.method)(call, source, out)

    def close(self) -> None:  # noqa: B027 - most reducers hold nothing
        """Frees the reducer's resources. It must not wait long for other ranks."""


def choose(call: Call, reducers: Sequence[Reducer]) -> tuple[Reducer, dict[str, str]]:
    """Returns the first reducer that accepts `call`, and the reasons why earlier ones declined.

    The reasons are keyed by reducer name. Raises PlatformError if no reducer accepts the call.
    """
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
