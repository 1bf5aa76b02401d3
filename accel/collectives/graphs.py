"""Implements `accel.graph_capture`, for capturing collectives in a CUDA graph or its equivalent."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch

from ..comm import communicator
from ..platforms import registry


@dataclass(frozen=True)
class GraphCapture:
    #: The stream to capture on. It is current inside the `with graph_capture()` block.
    stream: Any

    def check(self) -> None:
        """Raises if a group that uses a device has failed, such as by losing a rank in a replay.

        A replay cannot raise an error itself, so call this after synchronising with it.
        """
        for comm in list(communicator.communicators.values()):
            if comm.accelerator or comm.polls:
                comm.check_failure()


@contextlib.contextmanager
def graph_capture(device: torch.device | str | int | None = None) -> Iterator[GraphCapture]:
    """Makes a new side stream current, as warming up and capturing a graph require.

    The stream waits for the work that was queued before the block, and later work waits for the
    stream. `device` defaults to the current device of the current platform.
    """
    if device is None or isinstance(device, int):
        device_type = registry.current_platform().device_type
        device = device_type if device is None else f"{device_type}:{device}"
    device = torch.device(device)
    if device.type == "cpu":
        yield GraphCapture(torch.cpu.current_stream())
        return
    module = torch.get_device_module(device)
    outer, side = module.current_stream(device), module.Stream(device)
    side.wait_stream(outer)
    try:
        with module.stream(side):
            yield GraphCapture(side)
    finally:
        outer.wait_stream(side)
