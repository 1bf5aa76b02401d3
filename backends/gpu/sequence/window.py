"""A buffer on each rank with a cell for every rank, from which peers copy what it offers them."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from accel.tensors import numerics

from ..common.triton_support import Launch
from ..ipc.device import Device
from ..ipc.hardware import launch_settings
from ..ipc.status_words import StatusWords
from . import device_window as kernels

#: All of a rank's cells together.
CELLS_BYTES = 128 << 20

_ALIGNMENT = 4096
_TILE = 2048


def cell_bytes(size: int) -> int:
    return CELLS_BYTES // size // _ALIGNMENT * _ALIGNMENT


def buffer_bytes(size: int) -> int:
    control: int = kernels.CONTROL_BYTES.value
    return control + size * cell_bytes(size)


class Window:
    """Everything is queued on the current stream, but for the copies. Graphs replay it rightly."""

    def __init__(
        self, rank: int, buffers: Sequence[int], status: StatusWords, device: Device
    ) -> None:
        self._rank, self._buffers, self._status, self._device = rank, tuple(buffers), status, device
        self._settings = launch_settings(device.memory.target)
        self.cell_bytes = cell_bytes(len(buffers))
        self._own = device.bytes_at(buffers[rank], buffer_bytes(len(buffers)))

    def load(self) -> None:
        """The kernels that a rank cannot do without once it has begun to wait."""
        self._barrier().load()
        self._spoiling(self._own).load()

    def cell(self, index: int, like: Tensor) -> Tensor:
        """This rank's."""
        start = self._offset(index)
        return self._own[start : start + like.nbytes].view(like.dtype).view(like.shape)

    def barrier(self) -> None:
        """What follows sees all that the peers had queued before they came here."""
        self._barrier().run()

    def leave(self) -> None:
        """For good, within a pass. No rank's kernels wait for another's any longer."""
        self._status.give_up_on(self._rank)
        self._barrier(leaves=True).run()

    def fetch(self, peer: int, index: int, out: Tensor) -> Callable[[], None]:
        """Copies from its cell, on a side stream. Returns what makes this stream wait for that."""
        return self._device.copy_aside(out, self._buffers[peer] + self._offset(index))

    def add(self, addends: Tensor, out: Tensor) -> None:
        count, size = out.numel(), len(self._buffers)
        settings: dict[str, Any] = {"SIZE": size, "TILE": _TILE, "enable_fp_fusion": False}
        Launch(kernels.add, -(-count // _TILE), (addends, out, count), settings).run()

    def spoil_if_failed(self, result: Tensor) -> None:
        """`result` has no gaps. It becomes NaN if a meeting has failed, here or on a peer."""
        self._spoiling(result).run()

    def _barrier(self, leaves: bool = False) -> Launch:
        arguments = self._buffers, self._status.address, self._rank, int(leaves)
        return Launch(kernels.barrier, 1, arguments, self._settings)

    def _spoiling(self, result: Tensor) -> Launch:
        own = self._buffers[self._rank]
        arguments = result.data_ptr(), result.nbytes, own, self._status.address
        return Launch(kernels.spoil, 1, arguments, self._settings)

    def _offset(self, index: int) -> int:
        control: int = kernels.CONTROL_BYTES.value
        return control + index * self.cell_bytes


class SelfTest:
    """The self-test. It takes the cells more than once, so that a stale one shows."""

    def __init__(self, window: Window, rank: int, size: int, device: torch.device) -> None:
        generator = torch.Generator("cpu").manual_seed(0)
        shape = 3, size, min(window.cell_bytes, 1 << 16) // 2
        self._window, self._rank = window, rank
        self._right = torch.randn(shape, generator=generator, dtype=torch.bfloat16, device="cpu")
        self._found = torch.zeros_like(self._right, device=device)
        self._found[:, rank] = self._right[:, rank]
        self._total = torch.empty_like(self._found[0, 0])
        window.add(self._right[0].to(device), self._total)
        window.load()

    def run(self) -> bool:
        window, rank = self._window, self._rank
        for rows in self._found:
            window.cell(rank, rows[rank]).copy_(rows[rank])
            window.barrier()
            for peer, row in enumerate(rows):
                if peer != rank:
                    window.fetch(peer, peer, row)()
            window.barrier()
        adds_rightly = torch.equal(self._total.cpu(), numerics.pairwise_sum(self._right[0]))
        return torch.equal(self._found.cpu(), self._right) and adds_rightly
