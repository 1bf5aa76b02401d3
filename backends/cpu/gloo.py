"""The reducers for ranks that cannot all share memory."""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch

from accel.errors import CollectiveMismatchError
from accel.reducer import METHODS, Call, Reducer
from accel.signature import mismatch_error

from . import gloo_tree, native, relay
from .gloo_stream import Stream
from .gloo_tree import Tree
from .link import Link
from .placement import Placement
from .relay import Relay

if TYPE_CHECKING:
    from .board import Board
    from .host_tree import HostTree

_SPIN_SECONDS = 0.002


def board_bytes(size: int, chunk_bytes: int | None) -> int:
    """What a rank's outbox must hold for `HostsReducer`."""
    from .host_tree import HEADER_BYTES

    opening = HEADER_BYTES + gloo_tree.capacity(chunk_bytes)
    return max(opening, size * relay.piece_bytes(size, chunk_bytes))


class LinkReducer(Reducer):
    """Every call begins with a tree exchange, which checks it and completes a small all_reduce."""

    collectives = METHODS

    def __init__(self, link: Link, opening: Tree | HostTree, relay: Relay, crowded: bool) -> None:
        link.spin_seconds = 0.0 if crowded else _SPIN_SECONDS
        self._link, self._opening, self._relay = link, opening, relay

    def all_reduce(self, call: Call, source: torch.Tensor, out: torch.Tensor) -> None:
        if not self._opening.carries(call):
            return self._check_and_relay(call, source, out)
        with self._link:
            if self._opening.exchange(call, source, out):
                return
            error = self._find_mismatch(call)
        raise error

    def _check_and_relay(self, call: Call, source: torch.Tensor, out: torch.Tensor) -> None:
        with self._link:
            if self._opening.exchange(call, None, out):
                getattr(self._relay, METHODS[call.collective])(call, source, out)
                return
            error = self._find_mismatch(call)
        raise error

    reduce_scatter = all_gather = broadcast = _check_and_relay

    def close(self) -> None:
        self._link.rest()

    def _find_mismatch(self, call: Call) -> CollectiveMismatchError:
        return mismatch_error(self._link.members, self._link.gather(call.signature.pack()))


class GlooReducer(LinkReducer):
    """No two ranks share memory."""

    name = "gloo"

    def __init__(
        self, link: Link, chunk_bytes: int | None, crowded: bool, instruction_set: str | None
    ) -> None:
        reduce, ranks = native.reduce_with(instruction_set), range(link.members.size)
        relay = Relay(link, Placement(ranks), None, chunk_bytes, reduce)
        super().__init__(link, Tree(link, ranks, chunk_bytes, reduce), relay, crowded)
        self._stream = Stream(link, chunk_bytes, reduce)

    def all_reduce(self, call: Call, source: torch.Tensor, out: torch.Tensor) -> None:
        if self._opening.carries(call):
            return super().all_reduce(call, source, out)
        with self._link:
            flow = self._stream.prepare(call.op, source, out)
            if self._opening.exchange(call, None, out):
                return flow.run()
            error = self._find_mismatch(call)
        raise error

    def _find_mismatch(self, call: Call) -> CollectiveMismatchError:
        error = super()._find_mismatch(call)
        self._stream.cancel()
        return error


class HostsReducer(LinkReducer):
    """Shared memory within each host, and gloo between them. A lone rank has no `board`."""

    name = "shm+gloo"

    def __init__(
        self,
        link: Link,
        placement: Placement,
        board: Board | None,
        chunk_bytes: int | None,
        crowded: bool,
        instruction_set: str,
    ) -> None:
        from .host_tree import HostTree  # needs the extension

        reduce, me = native.reduce_with(instruction_set), link.members.rank
        opening: Tree | HostTree
        if placement.is_regular():
            opening = Tree(link, [host[0] for host in placement.hosts], chunk_bytes, reduce)
            if board is not None:
                opening = HostTree(opening, board, placement.host_of(me)[0], me, reduce)
        else:
            opening = Tree(link, range(placement.size), chunk_bytes, reduce)
        super().__init__(link, opening, Relay(link, placement, board, chunk_bytes, reduce), crowded)
        self._board = board

    def close(self) -> None:
        if self._board is not None:
            self._board.close()
        super().close()
