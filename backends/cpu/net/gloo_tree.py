"""The log-depth exchange that opens every call over gloo.

Ranks swap partial results with a partner in the neighbouring block of the canonical tree, for
blocks of 1, 2, 4, ... ranks. Where the right block is short, the left block's surplus ranks drop
out, and are handed the result at the end, again by doubling.

Each message is an envelope: a header, and the partial result if the tensor is small.
Envelopes are received into buffers of one fixed size, so ranks that disagree about the call cannot
overflow each other. The header carries the disagreement to all of them.
"""

import enum
import functools
import struct
from collections.abc import Sequence
from typing import NamedTuple

import torch

from accel.comm.reducer import Call
from accel.ops import ReduceOp
from accel.tensors import dtypes, numerics

from ..gloo.link import Link, Tag
from ..kernels.native import ReduceInto

_PAYLOAD_BYTES = 128 << 10
# The signature's two words, and whether all ranks so far agree.
_HEADER = struct.Struct("<2q?15x")


class Role(enum.Enum):
    SWAP = enum.auto()
    GIVE = enum.auto()
    TAKE = enum.auto()


class Step(NamedTuple):
    peer: int
    role: Role


def schedule(size: int) -> list[list[Step]]:
    """Each rank's steps, in order."""
    steps: list[list[Step]] = [[] for _ in range(size)]

    def pair(first: list[int], second: list[int], roles: tuple[Role, Role]) -> list[int]:
        pairs = list(zip(first, second, strict=False))
        for one, other in pairs:
            steps[one].append(Step(other, roles[0]))
            steps[other].append(Step(one, roles[1]))
        return sorted(rank for both in pairs for rank in both)

    join = functools.partial(pair, roles=(Role.SWAP, Role.SWAP))
    holders = numerics.pairwise([[rank] for rank in range(size)], join)
    while lacking := sorted(set(range(size)).difference(holders)):
        holders = sorted({*holders, *pair(holders, lacking, (Role.GIVE, Role.TAKE))})
    return steps


class _Envelope:
    def __init__(self, payload_bytes: int) -> None:
        self.memory = bytearray(_HEADER.size + payload_bytes)
        self.whole = torch.frombuffer(self.memory, dtype=torch.uint8)

    def payload(self, dtype: torch.dtype, nbytes: int) -> torch.Tensor:
        return self.whole[_HEADER.size : _HEADER.size + nbytes].view(dtype)


class _Views(NamedTuple):
    message: torch.Tensor
    mine: torch.Tensor
    theirs: list[torch.Tensor]


def capacity(chunk_bytes: int | None) -> int:
    return min(_PAYLOAD_BYTES, chunk_bytes or _PAYLOAD_BYTES)


class Tree:
    def __init__(
        self, link: Link, ranks: Sequence[int], chunk_bytes: int | None, reduce: ReduceInto
    ) -> None:
        """`ranks` take part: all, or one from each host, which brings its host's partial result."""
        self._link, self._reduce, self._capacity = link, reduce, capacity(chunk_bytes)
        me = link.members.rank
        steps = schedule(len(ranks))[ranks.index(me)] if me in ranks else []
        self._steps = [Step(ranks[peer], role) for peer, role in steps]
        self._outbox = _Envelope(self._capacity)
        self._inboxes = [_Envelope(self._capacity) for _ in self._steps]
        self._views: dict[tuple[torch.dtype, int], _Views] = {}

    def carries(self, call: Call) -> bool:
        nbytes = call.numel * dtypes.accumulator(call.dtype).itemsize
        return nbytes <= self._capacity and call.numel <= numerics.BLOCK

    def exchange(
        self, call: Call, source: torch.Tensor | None, out: torch.Tensor, agreed: bool = True
    ) -> bool:
        """Whether all ranks made this call. If so, and given a `source`, `out` has the result."""
        link = self._link
        numel = 0 if source is None else call.numel
        wide = dtypes.accumulator(call.dtype)
        length = _HEADER.size + numel * wide.itemsize
        # Posted first: gloo sends nothing until it hears that the receiver is ready.
        receives = [
            None if role is Role.GIVE else link.recv(inbox.whole, peer, Tag.TREE, length)
            for (peer, role), inbox in zip(self._steps, self._inboxes, strict=True)
        ]
        message, mine, theirs = self._views_for(wide, numel)
        signature = call.signature.pack()
        op = ReduceOp.SUM if call.op is ReduceOp.MEAN else call.op
        # A reduction of one part is the cheapest copy.
        if source is not None and numel:
            if wide is source.dtype:
                self._reduce(op, [source], mine)
            else:
                numerics.widen_into(source, mine)

        for (peer, role), inbox, receive, other in zip(
            self._steps, self._inboxes, receives, theirs, strict=True
        ):
            _HEADER.pack_into(self._outbox.memory, 0, *signature, agreed)
            send = None if role is Role.TAKE else link.send(message, peer, Tag.TREE)
            if receive is not None:
                link.wait([receive])
                agreed &= _HEADER.unpack_from(inbox.memory) == (*signature, True)
            if send is not None:
                link.settle(send)  # by now the peer is known to have posted its receive
            if agreed and numel and receive is not None:
                # Which side is left does not matter: every op is commutative, bit for bit.
                self._reduce(op, [mine, other] if role is Role.SWAP else [other], mine)

        if agreed and numel:
            if wide is call.dtype and op is call.op:
                self._reduce(op, [mine], out)
            else:
                numerics.finish_into(call.op, mine, link.members.size, out)
        return agreed

    def _views_for(self, dtype: torch.dtype, numel: int) -> _Views:
        """Slicing a tensor takes as long as a short addition, and calls tend to repeat."""
        views = self._views.get((dtype, numel))
        if views is None:
            if len(self._views) >= 64:
                self._views.clear()
            nbytes = numel * dtype.itemsize
            views = self._views[dtype, numel] = _Views(
                self._outbox.whole[: _HEADER.size + nbytes],
                self._outbox.payload(dtype, nbytes),
                [inbox.payload(dtype, nbytes) for inbox in self._inboxes],
            )
        return views
