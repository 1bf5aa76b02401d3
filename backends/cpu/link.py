"""Messages over a group's gloo connections, with waits that end and failures that name a rank."""

import contextlib
import enum
import json
import os
import time
import weakref
from collections.abc import Callable, Iterable
from datetime import timedelta
from typing import Any, NamedTuple

import torch
from torch.distributed import ProcessGroup

from accel import runtime, torch_internals
from accel.errors import AccelError, PlatformError
from accel.members import Members

from .faults import Fault, fault_error
from .helper_thread import TICK_SECONDS, HelperThread
from .roll_call import RollCall


class Tag(enum.IntEnum):
    """gloo matches messages by tag, so these keep accel's apart from the user's."""

    NOTICE = 0x7ACCE100
    PROBE = enum.auto()
    GATHER = enum.auto()
    TREE = enum.auto()
    SCATTER = enum.auto()
    COLLECT = enum.auto()


# When a wait of gloo's times out it closes every connection, before anyone can be told why.
_NEVER = timedelta(days=3650)
_GROUP_TIMEOUT = timedelta(0)
_WATCH_SECONDS = 0.001
_TICKS_PER_PROBE = 12
_RECORD_BYTES = 8192


class Transfer(NamedTuple):
    work: Any
    peer: int


class _Failed(Exception):
    """What this rank saw. `fault` is None if all it saw was another rank's notice."""

    def __init__(self, fault: Fault | None, peer: int) -> None:
        self.fault, self.peer = fault, peer


class Link:
    """One per group. Use it within `with link:`, where any exception fails the group."""

    @staticmethod
    def of(group: ProcessGroup) -> "Link":
        if group not in _links:
            backend = torch_internals.backend_of(group, "cpu")
            if backend is None or backend.name() != "gloo":
                raise PlatformError(
                    "accel reduces CPU tensors on groups that have a gloo backend for the CPU,"
                    " and this one has none: make it with backend='gloo' or 'cpu:gloo,...'"
                )
            _links[group] = Link(backend, Members.of(group))
        return _links[group]

    def __init__(self, backend: Any, members: Members) -> None:
        self.members = members
        self._backend = backend
        self._helper = HelperThread()
        self._roll_call = RollCall(backend, members, Tag.NOTICE)
        self._verdict: tuple[Fault, list[int]] | None = None
        self._busy = False
        self._awaited: Transfer | None = None
        self._ticks_waited = 0
        self._probe = torch.zeros(1, dtype=torch.uint8, device="cpu")

    def timeout(self) -> float:
        return runtime.timeout_seconds(self._backend)

    def __enter__(self) -> None:
        if self._verdict:
            raise fault_error(*self._verdict, self.members, self.timeout())
        if self._busy:
            raise AccelError("a collective is already running on this group")
        self._busy = True
        self._ticks_waited = 0

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if error is None:
            self._busy = False
            return
        seen = error if isinstance(error, _Failed) else None
        me = self.members.rank
        fault, peer = (seen.fault, seen.peer) if seen else (Fault.INTERRUPTED, me)
        self._verdict = Fault.INTERRUPTED, [me]  # stands if the roll call is interrupted too
        try:
            self._verdict = self._roll_call.hold(fault, peer, self._ticks_waited)
        finally:
            self._sever()
        if seen:
            raise fault_error(*self._verdict, self.members, self.timeout()) from seen.__cause__

    def send(self, tensor: torch.Tensor, peer: int, tag: Tag) -> Transfer:
        try:
            return Transfer(self._backend.send([tensor], peer, tag), peer)
        except RuntimeError as error:
            raise _Failed(Fault.LOST, peer) from error

    def recv(self, tensor: torch.Tensor, peer: int, tag: Tag) -> Transfer:
        """The message may be shorter than `tensor`. If it is longer, gloo aborts the process."""
        try:
            return Transfer(self._backend.recv([tensor], peer, tag), peer)
        except RuntimeError as error:
            raise _Failed(Fault.LOST, peer) from error

    def block_on(self, transfers: Iterable[Transfer], limit: timedelta = _NEVER) -> None:
        """gloo's own wait: for use within `supervise`."""
        for transfer in transfers:
            self._awaited = transfer
            try:
                transfer.work.wait(limit)
            except RuntimeError as error:
                raise _Failed(Fault.LOST, transfer.peer) from error
        self._awaited = None

    def settle(self, transfer: Transfer) -> None:
        """Ends a transfer that is known to be complete, or to need nothing more from the peer."""
        self.block_on([transfer], _GROUP_TIMEOUT)

    def supervise(self, work: Callable[[], object], *, probe: bool = False) -> None:
        """Runs `work` on the helper thread, and gives up on Ctrl-C, a notice or the deadline.

        gloo does not wake a wait whose connection closes in the middle of its message. With
        `probe`, a stalled wait is checked for that.
        """
        watched, since = None, 0.0

        def tick() -> None:
            nonlocal watched, since
            awaited = self._awaited
            if awaited is not watched:
                watched, since, self._ticks_waited = awaited, time.monotonic(), 0
            if awaited is None:
                return
            self._ticks_waited += 1
            if self._roll_call.has_begun():
                raise _Failed(None, awaited.peer)
            if time.monotonic() - since > self.timeout():
                raise _Failed(Fault.TIMED_OUT, awaited.peer)
            if probe and self._ticks_waited % _TICKS_PER_PROBE == 0:
                # Nothing is ever sent with this tag, but posting fails on a closed connection.
                self.recv(self._probe, awaited.peer, Tag.PROBE)

        self._helper.run(work, tick)

    def receive_soon(self, transfer: Transfer, has_arrived: Callable[[], bool]) -> None:
        """Waits for a short message, sparing the two thread switches of `supervise` if it is quick.

        gloo cannot be asked whether a receive is complete, so `has_arrived` looks at the buffer.
        """
        deadline = time.perf_counter() + _WATCH_SECONDS
        while not has_arrived():
            if time.perf_counter() > deadline:
                return self.supervise(lambda: self.block_on([transfer]))
            os.sched_yield()
        self.settle(transfer)

    def gather(self, value: object) -> list[Any]:
        """Every rank's `value`, by way of JSON."""
        record = bytearray(json.dumps(value).encode())
        assert len(record) <= _RECORD_BYTES
        outgoing = torch.frombuffer(record, dtype=torch.uint8)
        inbox = torch.zeros(self.members.size, _RECORD_BYTES, dtype=torch.uint8, device="cpu")
        inbox[self.members.rank, : len(record)] = outgoing
        transfers = [self.recv(inbox[peer], peer, Tag.GATHER) for peer in self.members.peers]
        transfers += [self.send(outgoing, peer, Tag.GATHER) for peer in self.members.peers]
        self.supervise(lambda: self.block_on(transfers))
        return [json.loads(row.numpy().tobytes().rstrip(b"\0")) for row in inbox]

    def rest(self) -> None:
        """Ends the helper thread until it is next needed."""
        self._helper.stop()

    def _sever(self) -> None:
        """Closes every connection, so that nothing more is written to the caller's tensor.

        gloo has no call for that, but does it when a wait times out.
        """
        for peer in self.members.peers:
            with contextlib.suppress(_Failed):
                self.block_on([self.recv(self._probe, peer, Tag.PROBE)], timedelta(milliseconds=1))
        self._helper.stop(wait_seconds=10 * TICK_SECONDS)


# A link lasts as long as its group's connections do: a notice may arrive at any time, and gloo
# spins for ever on a message whose buffer is gone.
_links: "weakref.WeakKeyDictionary[ProcessGroup, Link]" = weakref.WeakKeyDictionary()
