"""The reducers for ranks that cannot all share memory."""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch

from accel.comm.dispatch import Reduction
from accel.comm.reducer import METHODS, Call, Reducer
from accel.comm.signature import mismatch_error
from accel.comm.transfers import InBackground, Pass, Transfers
from accel.errors import CollectiveMismatchError
from accel.ops import ReduceOp

from ..gloo.link import Link
from ..kernels import native
from . import gloo_transfers, gloo_tree, relay
from .gloo_stream import Stream
from .gloo_transfers import GlooTransfers, Scratch
from .gloo_tree import Tree
from .placement import Placement
from .relay import Relay

if TYPE_CHECKING:
    from .board import Board
    from .host_tree import HostTree

_SPIN_SECONDS = 0.002
# gloo keeps a second thread of each rank busy.
_CORES_FOR_GLOO = 2
#: For a smaller part of a sequence, handing it to the group's thread costs more than it can hide.
LEAST_BACKGROUND_BYTES = 4 << 20


def board_bytes(size: int, chunk_bytes: int | None) -> int:
    """What a rank's outbox must hold for `HostsReducer`."""
    from .host_tree import HEADER_BYTES

    opening = HEADER_BYTES + gloo_tree.capacity(chunk_bytes)
    return max(opening, size * relay.piece_bytes(size, chunk_bytes))


class LinkReducer(Reducer):
    """Every call begins with a tree exchange, which checks it and completes a small all_reduce."""

    collectives = METHODS

    def __init__(self, link: Link, opening: Tree | HostTree, relay: Relay, cores: float) -> None:
        link.spin_seconds = 0.0 if cores < _CORES_FOR_GLOO else _SPIN_SECONDS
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
        self, link: Link, chunk_bytes: int | None, cores: float, instruction_set: str | None
    ) -> None:
        reduce, ranks = native.reduce_with(instruction_set), range(link.members.size)
        relay = Relay(link, Placement(ranks), None, chunk_bytes, reduce)
        super().__init__(link, Tree(link, ranks, chunk_bytes, reduce), relay, cores)
        self._stream, self._scratch = Stream(link, chunk_bytes, reduce), Scratch()

    def all_reduce(self, call: Call, source: torch.Tensor, out: torch.Tensor) -> None:
        if self._opening.carries(call):
            return super().all_reduce(call, source, out)
        with self._link:
            flow = self._stream.prepare(call.op, source, out)
            if self._opening.exchange(call, None, out):
                return flow.run()
            error = self._find_mismatch(call)
        raise error

    def transfers(self, of: Pass) -> Transfers | None:
        if not of.fuse or of.part_bytes < gloo_transfers.LEAST_BYTES:
            return None
        return GlooTransfers(of, self._link, self._scratch, self._stream.reduce)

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
        cores: float,
        instruction_set: str,
    ) -> None:
        """`cores` is per rank."""
        from .host_tree import HostTree  # needs the extension

        reduce, me = native.reduce_with(instruction_set), link.members.rank
        opening: Tree | HostTree
        if placement.is_regular():
            opening = Tree(link, [host[0] for host in placement.hosts], chunk_bytes, reduce)
            if board is not None:
                opening = HostTree(opening, board, placement.host_of(me)[0], me, reduce)
        else:
            opening = Tree(link, range(placement.size), chunk_bytes, reduce)
        super().__init__(link, opening, Relay(link, placement, board, chunk_bytes, reduce), cores)
        self._board, self._cores = board, cores

    def transfers(self, of: Pass) -> Transfers | None:
        """Not straight between ranks, which would send more between the hosts."""
        if not of.fuse or of.part_bytes < LEAST_BACKGROUND_BYTES:
            return None
        # Relaying is work for a core, which must not be one that the matmul is using.
        has_a_core = self._cores >= torch.get_num_threads() + 1
        (have_all,) = Reduction(of.route, ReduceOp.MIN, False).of_numbers([has_a_core])
        return InBackground(of) if have_all else None

    def close(self) -> None:
        if self._board is not None:
            self._board.close()
        super().close()
