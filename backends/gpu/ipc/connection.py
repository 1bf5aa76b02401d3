"""Ranks map each other's buffers and try the kernels. If any rank fails, all do, for one reason."""

from __future__ import annotations

import abc
import contextlib
import functools
import os
import sys
import threading
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

import torch

from accel.base import host
from accel.comm.negotiation import run_on_all_ranks
from accel.errors import AccelError, PlatformError

from ...generic.group_config import GroupConfig
from .hardware import Hardware
from .status_words import StatusWords
from .watchdog import Process, Watchdog, this_process

if TYPE_CHECKING:
    from .device import Device

_SIZES = range(2, 9)


class Unavailable(AccelError):
    """Raised on all ranks at the same point."""


class _Offer(NamedTuple):
    host: str
    process: Process
    device: str
    processors: int


class Connection(abc.ABC):
    #: What the buffers are for.
    purpose: ClassVar[str]
    watchdog: Watchdog

    def __init__(self, config: GroupConfig, open_device: Callable[[], Device]) -> None:
        if (size := config.members.size) not in _SIZES:
            raise Unavailable(f"it serves {_SIZES[0]} to {_SIZES[-1]} ranks, not {size}")
        self._config, self._pid = config, os.getpid()
        self._undo = contextlib.ExitStack()
        try:
            with contextlib.ExitStack() as aside:
                offers = self._together("offer a GPU", lambda: self._offer(open_device, aside))
                self._connect([_Offer(*offer) for offer in offers])
        except BaseException:
            self.close()
            raise
        config.comm.polls.append(self.watchdog.report)

    @abc.abstractmethod
    def _buffer_bytes(self, size: int, hardware: Hardware) -> int: ...

    @abc.abstractmethod
    def _open(
        self, buffers: Sequence[int], status: StatusWords, hardware: Hardware
    ) -> Callable[[], bool]:
        """Takes up the buffers, which are zero. Returns a self-test whose kernels are loaded."""

    def check_device(self, device: torch.device) -> None:
        if device != self.device.where:
            raise ValueError(
                f"this group's peer memory for {self.purpose} is on {self.device.where},"
                f" not {device}"
            )

    def close(self) -> None:
        """Waits for the work that is queued on the GPU, which may be using the buffers."""
        # A forked child cannot use the GPU, and a rank that is crashing must not wait for peers.
        if os.getpid() == self._pid and not _is_crashing():
            self._undo.close()
        elif hasattr(self, "watchdog"):
            self.watchdog.timeout = 0.001
        self._undo.pop_all()

    def _offer(self, open_device: Callable[[], Device], aside: contextlib.ExitStack) -> _Offer:
        self.device = open_device()
        aside.enter_context(self.device.aside())
        return _Offer(host.identity(), this_process(), self.device.uuid, self.device.processors)

    def _connect(self, offers: Sequence[_Offer]) -> None:
        if (hosts := len({offer.host for offer in offers})) > 1:
            raise Unavailable(f"the ranks are on {hosts} hosts")
        handles = self._together("allocate a buffer", lambda: self._allocate(offers))
        self._together("map the buffers", lambda: self._map(offers, handles))
        self._together("try the kernels", self._try)
        self.watchdog.end_self_test()
        del self._self_test

    def _allocate(self, offers: Sequence[_Offer]) -> str:
        device = self.device
        for rank, offer in enumerate(offers):
            if not device.can_reach(offer.device):
                raise Unavailable(f"its GPU has no peer access to that of rank {rank}")
        # Half, to leave room for other streams.
        processors = min(offer.processors for offer in offers) / 2
        self._hardware = Hardware(device.memory.target, processors, device.starts_early)
        nbytes = self._buffer_bytes(len(offers), self._hardware)
        self._buffer = device.memory.allocate(nbytes)
        self._undo.callback(device.while_current, device.memory.free, self._buffer)
        device.zero(self._buffer, nbytes)
        return device.memory.export(self._buffer).hex()

    def _map(self, offers: Sequence[_Offer], handles: Sequence[str]) -> None:
        device, members = self.device, self._config.members
        buffers = [self._buffer] * members.size
        for peer in members.peers:
            buffers[peer] = device.memory.open(bytes.fromhex(handles[peer]))
            self._undo.callback(device.while_current, device.memory.close, buffers[peer])
        self._status = StatusWords(pinned=device.where.type != "cpu")
        processes = [offer.process for offer in offers]
        self.watchdog = Watchdog(self._config, self._status, processes, self.purpose)
        self._undo.callback(self.watchdog.stop)
        self._undo.callback(device.synchronize)
        self._self_test = self._open(buffers, self._status, self._hardware)

    def _try(self) -> None:
        """Some hosts offer peer access that loses or delays writes."""
        is_right = self._self_test()
        if self._status.failure():
            raise PlatformError("in the self-test, a peer's writes did not arrive")
        if not is_right:
            raise PlatformError("the self-test gave a wrong result")

    def _together(self, action: str, step: Callable[[], object]) -> list[Any]:
        """Returns every rank's result of `step`. If any rank fails, all raise Unavailable."""
        gather = functools.partial(self._config.gather, f"{action} for {self.purpose}")
        # A tensor that is made in inference mode could not be written outside it.
        with torch.inference_mode(False):
            return run_on_all_ranks(self._config.members, gather, step, Unavailable)


def _is_crashing() -> bool:
    return hasattr(sys, "last_value") and not threading.main_thread().is_alive()
