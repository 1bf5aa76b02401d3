"""Messages over a group's gloo connections, with waits that end and failures that name a rank."""

import contextlib
import enum
import functools
import json
import time
from collections.abc import Callable, Iterable, Sequence
from datetime import timedelta
from typing import Any, NamedTuple, cast

import torch
from torch.distributed import ProcessGroup

from accel.base import torch_internals
from accel.comm import timeouts
from accel.comm.communicator import Communicator, communicator_for
from accel.comm.faults import Fault, fault_error
from accel.comm.members import Members
from accel.errors import AccelError

from . import side_gloo, sockets
from .failure_detector import FailureDetector
from .helper_thread import TICK_SECONDS, HelperThread, Job
from .sentinel import Sentinel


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
_SECONDS_BEFORE_PROBE = 0.5
_RECORD_BYTES = 8192


class Transfer(NamedTuple):
    work: Any
    peer: int
    sentinel: Sentinel | None = None


class Failed(Exception):
    """What this rank saw. `fault` is None if all it saw was another rank's notice."""

    def __init__(self, fault: Fault | None, peer: int) -> None:
        self.fault, self.peer = fault, peer


class Link:
    """One per group. Use it within `with link:`, where any exception fails the group."""

    @staticmethod
    def of(group: ProcessGroup) -> "Link":
        comm = communicator_for(group)
        if comm.link is None:
            members, own = Members.of(group), torch_internals.any_backend_of(group, "cpu")
            timeout = functools.partial(timeouts.timeout_seconds, own)
            backend = torch_internals.backend_of(group, "cpu")
            if backend is None or backend.name() != "gloo":
                backend = side_gloo.connect(group, members, timeout())
            comm.link = Link(comm, backend, members, timeout)
        return cast(Link, comm.link)

    def __init__(
        self, comm: Communicator, backend: Any, members: Members, timeout: Callable[[], float]
    ) -> None:
        self.members = members
        self.timeout = timeout
        #: How long a wait spins before it sleeps.
        self.spin_seconds = 0.0
        self.comm, self._backend = comm, backend
        self._helper = HelperThread()
        self._failure_detector = FailureDetector(backend, members, Tag.NOTICE)
        #: True during a collective, and for good after one has failed.
        self._busy = False
        self._awaited: Transfer | None = None
        self._ticks_waited = 0
        self._probe = torch.zeros(1, dtype=torch.uint8, device="cpu")

    def __enter__(self) -> None:
        self.comm.check_failure()
        if self._busy:
            raise AccelError("a collective is already running on this group")
        self._busy = True
        self._ticks_waited = 0

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if error is None:
            self._busy = False
            return
        seen = error if isinstance(error, Failed) else None
        me = self.members.rank
        fault, peer = (seen.fault, seen.peer) if seen else (Fault.INTERRUPTED, me)
        failure = Fault.INTERRUPTED, [me]  # stands if the diagnosis is interrupted too
        try:
            failure = self._failure_detector.diagnose(fault, peer, self._ticks_waited)
        finally:
            self.comm.fail(fault_error(*failure, self.members, self.timeout()))
            self.disconnect()
        if seen:
            raise fault_error(*failure, self.members, self.timeout()) from seen.__cause__

    def send(self, tensor: torch.Tensor, peer: int, tag: Tag) -> Transfer:
        try:
            return Transfer(self._backend.send([tensor], peer, tag), peer)
        except RuntimeError as error:
            raise Failed(Fault.LOST, peer) from error

    def recv(self, buffer: torch.Tensor, peer: int, tag: Tag, expected_bytes: int = 0) -> Transfer:
        """The message may be shorter than `buffer`. If it is longer, gloo aborts the process.

        With `expected_bytes`, the buffer may be written at once, and `wait` is quicker.
        """
        sentinel = None
        if expected_bytes >= Sentinel.BYTES:
            sentinel = Sentinel(buffer.data_ptr() + expected_bytes - Sentinel.BYTES)
        try:
            return Transfer(self._backend.recv([buffer], peer, tag), peer, sentinel)
        except RuntimeError as error:
            raise Failed(Fault.LOST, peer) from error

    def wait(self, transfers: Sequence[Transfer]) -> None:
        for done, transfer in enumerate(transfers):
            if transfer.sentinel is None or not transfer.sentinel.changes_within(self.spin_seconds):
                return self.join(self.wait_in_background(transfers[done:]))
            self.settle(transfer)

    def settle(self, transfer: Transfer, limit: timedelta = _GROUP_TIMEOUT) -> None:
        """gloo's own wait: for a transfer that is known to need nothing more from the peer."""
        try:
            transfer.work.wait(limit)
        except RuntimeError as error:
            raise Failed(Fault.LOST, transfer.peer) from error

    def wait_in_background(self, transfers: Iterable[Transfer]) -> Job:
        """A generator runs on the helper thread too."""

        def block() -> None:
            for transfer in transfers:
                self._awaited = transfer
                self.settle(transfer, _NEVER)
            self._awaited = None

        return self._helper.submit(block)

    def join(self, job: Job) -> None:
        """Waits for a background wait, and gives up on Ctrl-C, a notice or the deadline."""
        watched, since, next_probe = None, 0.0, 0.0

        def tick() -> None:
            nonlocal watched, since, next_probe
            awaited = self._awaited
            if awaited is not watched:
                watched, since = awaited, time.monotonic()
                self._ticks_waited, next_probe = 0, _SECONDS_BEFORE_PROBE
            if awaited is None:
                return
            waited = time.monotonic() - since
            self.check_progress(awaited.peer, waited)
            if waited > next_probe:
                # gloo does not wake a wait whose connection closes in the middle of its message,
                # but it does refuse a new receive. Each probe stays posted, so they thin out.
                self.recv(self._probe, awaited.peer, Tag.PROBE)
                next_probe *= 2

        job.wait(tick, self.spin_seconds)

    def check_progress(self, peer: int, seconds_waited: float) -> None:
        """Call regularly in a wait for `peer`. Ends it on a notice, or at the deadline."""
        self._ticks_waited = int(seconds_waited / TICK_SECONDS)
        if self._failure_detector.has_notice():
            raise Failed(None, peer)
        timeout = self.timeout()
        if seconds_waited > timeout / 2 and sockets.is_cut_off(self._backend, timeout / 2):
            raise Failed(Fault.CUT_OFF, peer)
        if seconds_waited > timeout:
            raise Failed(Fault.TIMED_OUT, peer)

    def gather(self, value: object) -> list[Any]:
        """Every rank's `value`, by way of JSON."""
        record = bytearray(json.dumps(value).encode())
        assert len(record) <= _RECORD_BYTES
        outgoing = torch.frombuffer(record, dtype=torch.uint8)
        inbox = torch.zeros(self.members.size, _RECORD_BYTES, dtype=torch.uint8, device="cpu")
        inbox[self.members.rank, : len(record)] = outgoing
        transfers = [self.recv(inbox[peer], peer, Tag.GATHER) for peer in self.members.peers]
        transfers += [self.send(outgoing, peer, Tag.GATHER) for peer in self.members.peers]
        self.wait(transfers)
        return [json.loads(row.numpy().tobytes().rstrip(b"\0")) for row in inbox]

    def rest(self) -> None:
        """Ends the helper thread until it is next needed."""
        self._helper.stop()

    def close(self) -> None:
        """`disconnect`, once the peers have what was sent to them."""
        if not self._busy:
            sockets.drain()
        self.disconnect()

    def disconnect(self) -> None:
        """Closes every connection, so that peers notice and nothing more is written to any tensor.

        gloo has no call for that, but does it when a wait times out.
        """
        for peer in self.members.peers:
            with contextlib.suppress(Failed):
                self.settle(self.recv(self._probe, peer, Tag.PROBE), timedelta(milliseconds=1))
        self._helper.stop(wait_seconds=10 * TICK_SECONDS)
