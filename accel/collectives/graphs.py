"""Capturing calls in a device's graphs."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch

from ..comm import communicator
from ..platforms import registry


@dataclass(frozen=True)
class GraphCapture:
    #: The stream to capture on. It is current within the block.
    stream: Any

    def check(self) -> None:
        """Raises if a rank was lost in a replay that has ended. A replay itself cannot raise."""
        for comm in list(communicator.communicators.values()):
            comm.check_failure()


@contextlib.contextmanager
def graph_capture(device: torch.device | str | int | None = None) -> Iterator[GraphCapture]:
    """Moves to a side stream, as warming up and capturing need, in order with the work around it.

    `device` is by default the current one of the current platform.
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
