"""The window: a rank's IPC buffer for the transfers of the sequence-parallel matmuls.

A window has one fixed-size slot per rank. To send data, a rank writes it into a slot of
its own window. After a barrier, the peers copy it out on a side stream.
"""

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

#: The total size of the slots in one window.
SLOTS_BYTES = 128 << 20

_ALIGNMENT = 4096
_CONTROL_BYTES: int = kernels.CONTROL_BYTES.value
_TILE = 2048


def slot_bytes(size: int) -> int:
    """Returns the size of one slot in a group of `size` ranks."""
    return SLOTS_BYTES // size // _ALIGNMENT * _ALIGNMENT


def buffer_bytes(size: int) -> int:
    return _CONTROL_BYTES + size * slot_bytes(size)


class Window:
    """One rank's access to its own window and its peers'. `buffers` lists them in rank order.

    `fetch` copies on a side stream, and all other work is queued on the current stream. The barrier
    count is kept in GPU memory, so a captured CUDA graph replays correctly.
    """

    def __init__(
        self, rank: int, buffers: Sequence[int], status: StatusWords, device: Device
    ) -> None:
        self._rank, self._buffers, self._status, self._device = rank, tuple(buffers), status, device
        self._settings = launch_settings(device.memory.target)
        self.slot_bytes = slot_bytes(len(buffers))
        self._own = device.bytes_at(buffers[rank], buffer_bytes(len(buffers)))

    def load(self) -> None:
        """Compiles and loads the barrier and NaN-fill kernels ahead of their first use.

        Loading a kernel blocks until the running ones finish, so it must not happen while a barrier
        is waiting for peers.
        """
        self._barrier().load()
        self._fill_nan_launch(self._own).load()

    def slot(self, index: int, like: Tensor) -> Tensor:
        """Returns slot `index` of this rank's window, viewed with the shape and dtype of `like`."""
        start = self._offset(index)
        return self._own[start : start + like.nbytes].view(like.dtype).view(like.shape)

    def barrier(self) -> None:
        """Queues a barrier. Later work sees all that the peers queued before their own barrier."""
        self._barrier().run()

    def leave(self) -> None:
        """Abandons the current operation after an error, and marks this rank as lost on all ranks.

        This is permanent. From then on, no rank's barrier waits for another rank.
        """
        self._status.give_up_on(self._rank)
        self._barrier(leaves=True).run()

    def fetch(self, peer: int, index: int, out: Tensor) -> Callable[[], None]:
        """Starts copying slot `index` of `peer`'s window into `out`, on a side stream.

        Returns a function that makes the current stream wait for the copy.
        """
        return self._device.copy_async(out, self._buffers[peer] + self._offset(index))

    def add(self, addends: Tensor, out: Tensor) -> None:
        """Sums `addends`, which holds one tensor like `out` for each rank, into `out`."""
        count, size = out.numel(), len(self._buffers)
        settings: dict[str, Any] = {"SIZE": size, "TILE": _TILE, "enable_fp_fusion": False}
        Launch(kernels.add, -(-count // _TILE), (addends, out, count), settings).run()

    def fill_nan_if_failed(self, result: Tensor) -> None:
        """Queues a kernel that fills `result` with NaN if a barrier has failed on any rank.

        `result` must have no gaps in memory.
        """
        self._fill_nan_launch(result).run()

    def _barrier(self, leaves: bool = False) -> Launch:
        arguments = self._buffers, self._status.address, self._rank, int(leaves)
        return Launch(kernels.barrier, 1, arguments, self._settings)

    def _fill_nan_launch(self, result: Tensor) -> Launch:
        own = self._buffers[self._rank]
        arguments = result.data_ptr(), result.nbytes, own, self._status.address
        return Launch(kernels.fill_nan, 1, arguments, self._settings)

    def _offset(self, index: int) -> int:
        return _CONTROL_BYTES + index * self.slot_bytes


class SelfTest:
    """Checks the window's barrier, copies and sum on this host, before a group uses them.

    Each slot is used three times with different data, to detect reads of stale data. The
    constructor compiles the kernels. All ranks must then call `run` together, which returns whether
    the results are correct.
    """

    def __init__(self, window: Window, rank: int, size: int, device: torch.device) -> None:
        generator = torch.Generator("cpu").manual_seed(0)
        shape = 3, size, min(window.slot_bytes, 1 << 16) // 2
        self._window, self._rank = window, rank
        self._expected = torch.randn(shape, generator=generator, dtype=torch.bfloat16, device="cpu")
        self._found = torch.zeros_like(self._expected, device=device)
        self._found[:, rank] = self._expected[:, rank]
        self._total = torch.empty_like(self._found[0, 0])
        window.add(self._expected[0].to(device), self._total)
        window.load()

    def run(self) -> bool:
        window, rank = self._window, self._rank
        for rows in self._found:
            window.slot(rank, rows[rank]).copy_(rows[rank])
            window.barrier()
            for peer, row in enumerate(rows):
                if peer != rank:
                    window.fetch(peer, peer, row)()
            window.barrier()
        sum_is_correct = torch.equal(self._total.cpu(), numerics.pairwise_sum(self._expected[0]))
        return torch.equal(self._found.cpu(), self._expected) and sum_is_correct
