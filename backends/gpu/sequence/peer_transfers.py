"""Parts of a sequence that the GPUs copy from each other's windows, while the matmuls go on.

The cell with a rank's own number has what it offers to all, and each other cell the addends for
that rank. A round fills each cell at most once, and begins when all have emptied them.

Ranks wait for each other between matmuls, on the matmuls' stream. The side stream only copies, so
no waiting kernel takes a processor from a matmul.
"""

from __future__ import annotations

import collections
import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING

from torch import Tensor

from accel.base import log
from accel.comm.transfers import Multiply, SequenceSpec, Transfers, Wait

from ...generic import library_transfers
from ...generic.group_config import GroupConfig
from ..ipc.connection import Connection, Unavailable
from ..ipc.device import Device
from ..ipc.status_words import StatusWords

if TYPE_CHECKING:
    from ..ipc.hardware import Hardware
    from .window import Window


class WindowConnection(Connection):
    purpose = "sequence-parallel matmuls"
    window: Window

    def _buffer_bytes(self, size: int, hardware: Hardware) -> int:
        from .window import buffer_bytes  # needs Triton

        return buffer_bytes(size)

    def _open(
        self, buffers: Sequence[int], status: StatusWords, hardware: Hardware
    ) -> Callable[[], bool]:
        from .window import SelfTest, Window

        rank = self._config.members.rank
        self.window = Window(rank, buffers, status, self.device)
        return SelfTest(self.window, rank, len(buffers), self.device.where).run


class Windows:
    """Connects at the first pass that would gain."""

    def __init__(self, config: GroupConfig, open_device: Callable[[], Device]) -> None:
        self._config, self._open_device = config, open_device
        self._connection: WindowConnection | None = None
        self._has_tried = False

    def transfers(self, spec: SequenceSpec) -> Transfers | None:
        # Without the library, the other way is through the host, which is slower at any size.
        is_small = (
            spec.part_bytes < library_transfers.LEAST_BYTES and not self._config.unusable_reason
        )
        if not spec.fuse or is_small:
            return None
        if not self._has_tried:
            try:
                self._connection = WindowConnection(self._config, self._open_device)
            except Unavailable as reason:
                log.logger.info("accel's sequence-parallel matmuls use no peer memory: %s", reason)
            self._has_tried = True
        connection = self._connection
        fits = connection and spec.row_bytes <= connection.window.cell_bytes
        return PeerTransfers(spec, connection) if connection and fits else None

    def close(self) -> None:
        if self._connection is not None:
            self._connection.close()


class PeerTransfers(Transfers):
    def __init__(self, spec: SequenceSpec, connection: WindowConnection) -> None:
        super().__init__(spec)
        self._connection, self._window = connection, connection.window
        self._pieces = spec.pieces(self._window.cell_bytes)
        #: Of the gather: the pieces that no round has taken yet, and the spans under way.
        self._unsent: collections.deque[tuple[slice, Tensor]] = collections.deque()
        self._arriving: collections.deque[tuple[slice, Wait]] = collections.deque()
        self._last_copy: Wait = lambda: None
        self._has_begun = False

    @contextlib.contextmanager
    def running(self, results: Sequence[Tensor]) -> Iterator[None]:
        with self._connection.device.after_last_call():
            try:
                self._connection.check_device(self.spec.device)
                yield
            except BaseException:
                self._window.leave()
                raise
            finally:
                self._last_copy()
            for result in results:
                self._window.spoil_if_failed(result)

    def gather(self, part: Tensor) -> tuple[Tensor, Iterator[slice]]:
        whole = self.spec.new_sequence()
        whole[self.spec.span(self.spec.comm.rank)] = part
        self._unsent.extend((piece, whole) for piece in self._pieces)
        self._begin_round()

        def spans() -> Iterator[slice]:
            while self._arriving or self._unsent:
                if not self._arriving:
                    self._begin_round()
                span, wait = self._arriving.popleft()
                wait()
                yield span

        return whole, spans()

    def sum(self, multiply: Multiply, out: Tensor) -> Wait:
        spec, rank, window = self.spec, self.spec.comm.rank, self._window
        addends = spec.new_sequence()
        for piece in self._pieces:
            if piece.start or not self._has_begun:  # else it joins the gather's round
                self._begin_round()
            own = addends[spec.span(rank, piece)]
            for taker, giver in spec.steps():
                multiply(spec.span(taker, piece), window.cell(taker, own))
                window.barrier()
                self._fetch(giver, rank, addends[spec.span(giver, piece)])
            multiply(spec.span(rank, piece), own)

        def wait() -> None:
            self._last_copy()
            window.add(addends, out)

        return wait

    def _begin_round(self) -> None:
        """With the gather's next piece, if it has one."""
        spec, rank, window = self.spec, self.spec.comm.rank, self._window
        self._last_copy()
        window.barrier()
        self._has_begun = True
        if not self._unsent:
            return
        piece, whole = self._unsent.popleft()
        own = whole[spec.span(rank, piece)]
        window.cell(rank, own).copy_(own)
        window.barrier()
        self._arriving.append((spec.span(rank, piece), lambda: None))
        for _, giver in spec.steps():
            span = spec.span(giver, piece)
            self._arriving.append((span, self._fetch(giver, giver, whole[span])))

    def _fetch(self, peer: int, cell: int, out: Tensor) -> Wait:
        self._last_copy = self._window.fetch(peer, cell, out)
        return self._last_copy
