"""Moves the data of sequence-parallel matmuls by direct GPU copies that overlap the matmuls.

Each rank has a window with one slot per rank (see `window.py`). In rank r's window, slot r holds
the rows that all peers gather from r. Any other slot p holds r's addends for rank p: its
contribution to the sum that p receives. Data moves in rounds. A round writes each slot at most
once, and begins only when all ranks have finished reading the previous round's slots.

The barriers run between the matmuls, on the matmuls' own stream. The side stream only copies, so a
waiting kernel never takes an SM away from a matmul.
"""

from __future__ import annotations

import collections
import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING

from torch import Tensor

from accel.base import log
from accel.comm.transfers import Multiply, SequenceSpec, Transfers, Wait

from ...generic import library
from ...generic.group_config import GroupConfig
from ..ipc.connection import Connection, Unavailable
from ..ipc.device import Device

if TYPE_CHECKING:
    from .window import Window


class WindowConnection(Connection):
    """The peer-mapped buffers for sequence-parallel matmuls, and this rank's `Window` on them."""

    purpose = "sequence-parallel matmuls"
    window: Window

    def _buffer_bytes(self, size: int) -> int:
        from .window import buffer_bytes  # needs Triton

        return buffer_bytes(size)

    def _open(self, buffers: Sequence[int]) -> Callable[[], bool]:
        from .window import SelfTest, Window

        rank = self._config.members.rank
        self.window = Window(rank, buffers, self._status, self.device)
        return SelfTest(self.window, rank, len(buffers), self.device.torch_device).run


class Windows:
    """Provides a group's transfers through peer GPU memory, for sequence-parallel matmuls.

    The memory is set up by the first matmul that is large enough to use it.
    """

    def __init__(self, config: GroupConfig, open_device: Callable[[], Device]) -> None:
        self._config, self._open_device = config, open_device
        self._connection: WindowConnection | None = None
        self._has_tried = False

    def transfers(self, spec: SequenceSpec) -> Transfers | None:
        """Returns transfers through peer memory, or None if they are unavailable or would not pay.

        All ranks must call this together.
        """
        # Small parts are left to the vendor's library. If that is unusable, they would go through
        # the host, which is slower than peer memory at every size.
        is_small = spec.part_bytes < library.MIN_PART_BYTES and not self._config.unusable_reason
        if not spec.fuse or is_small:
            return None
        if not self._has_tried:
            try:
                self._connection = WindowConnection(self._config, self._open_device)
            except Unavailable as reason:
                log.logger.info("accel's sequence-parallel matmuls use no peer memory: %s", reason)
            self._has_tried = True
        if self._connection is None or spec.row_bytes > self._connection.window.slot_bytes:
            return None
        return PeerTransfers(spec, self._connection)

    def close(self) -> None:
        if self._connection is not None:
            self._connection.close()


class PeerTransfers(Transfers):
    """Runs the transfers of one forward or backward pass through the ranks' windows.

    Each rank's part of the sequence is cut into pieces that fit in a slot. A round moves one piece.
    """

    def __init__(self, spec: SequenceSpec, connection: WindowConnection) -> None:
        super().__init__(spec)
        self._connection, self._window = connection, connection.window
        self._pieces = spec.pieces(self._window.slot_bytes)
        #: The gather's state: the pieces that no round has sent yet, each with the tensor that it
        #: is gathered into, and the spans that are being copied, each with its wait function.
        self._unsent: collections.deque[tuple[slice, Tensor]] = collections.deque()
        self._arriving: collections.deque[tuple[slice, Wait]] = collections.deque()
        #: Makes the current stream wait for the latest copy, and so for all earlier copies.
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
                self._window.fill_nan_if_failed(result)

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
            # The first piece shares the gather's round, if there is one: they use different slots.
            if piece.start or not self._has_begun:
                self._begin_round()
            own = addends[spec.span(rank, piece)]
            for receiver, sender in spec.steps():
                multiply(spec.span(receiver, piece), window.slot(receiver, own))
                window.barrier()
                self._fetch(sender, rank, addends[spec.span(sender, piece)])
            multiply(spec.span(rank, piece), own)

        def wait() -> None:
            self._last_copy()
            window.add(addends, out)

        return wait

    def _begin_round(self) -> None:
        """Waits until the peers have read the last round's data, then sends any next piece."""
        spec, rank, window = self.spec, self.spec.comm.rank, self._window
        self._last_copy()
        window.barrier()
        self._has_begun = True
        if not self._unsent:
            return
        piece, whole = self._unsent.popleft()
        own = whole[spec.span(rank, piece)]
        window.slot(rank, own).copy_(own)
        window.barrier()
        self._arriving.append((spec.span(rank, piece), lambda: None))
        for _, sender in spec.steps():
            span = spec.span(sender, piece)
            self._arriving.append((span, self._fetch(sender, sender, whole[span])))

    def _fetch(self, peer: int, slot: int, out: Tensor) -> Wait:
        """Starts copying a slot of `peer`'s window into `out`, and returns its wait function."""
        self._last_copy = self._window.fetch(peer, slot, out)
        return self._last_copy
