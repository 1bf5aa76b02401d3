"""Runs a group's sends and receives, which this module calls messages.

Only two ranks take part in a message, so messages bypass the call queue. A message and another call
wait for each other only if they touch the same memory: the later one then sees what the earlier one
writes. A send never holds anything up. If its tensor is about to be overwritten, it is copied.

Like a collective, a message waits for the callbacks that stand before it: see `order.py`.
"""

from __future__ import annotations

import contextlib
import functools
import threading
import time
from collections.abc import Callable, Iterable, Sequence
from datetime import timedelta
from typing import TYPE_CHECKING, Any

import torch

from ..base import log
from ..base.c10d_works import VisibleWork
from ..base.torch_internals import never_traced
from ..errors import AccelError, CollectiveMismatchError, CollectiveTimeoutError, with_sentence
from ..tensors import dtypes, flat, pinning
from ..tensors.overlap import overlaps
from . import chooser, order, overtaking
from .faults import Fault, fault_error
from .mailbox import ANYONE, LEFT, Mailbox, Match
from .promise import Promise
from .task import Plan

if TYPE_CHECKING:
    from .communicator import Communicator

# How often a wait checks for Ctrl-C, a lost peer and its timeout.
_TICK_SECONDS = 0.02
# The codes of the dtypes. 0 marks a message that stands in for a call with a bad argument.
_KINDS = {dtype: code for code, dtype in enumerate(dtypes.ALL, 1)}
# Finished messages that nobody waits for are looked for once there are this many.
_SWEEP_FROM = 64


class Messages:
    """One group's pending messages. Any thread may call any method."""

    def __init__(self, comm: Communicator, mailbox: Mailbox) -> None:
        self.comm, self.mailbox = comm, mailbox
        #: The unfinished messages, oldest first, and the storage that each has pinned.
        self.pending: dict[Message, torch.UntypedStorage] = {}
        self.lock = threading.RLock()
        self._sweep_at = _SWEEP_FROM
        comm.on_fault.append(lambda fault, culprits: mailbox.fail(fault, culprits[0]))

    def post(
        self, is_send: bool, tensor: torch.Tensor, peer: int, tag: int, is_dense: bool = False
    ) -> Message:
        """Starts a checked send or receive. `is_dense` promises a dense tensor on the CPU."""
        comm, message = self.comm, Message()
        comm.check_usable()
        message.owner, message.is_send, message.tensor = self, is_send, tensor
        message.peer, message.tag = peer, tag
        message.signature = _KINDS.get(tensor.dtype, 0), tensor.numel()
        if not (is_dense or (tensor.is_cpu and flat.is_dense(tensor))):
            message.copy = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu")
            if not tensor.is_cpu:
                comm.join_side_stream()
                log.warn_of_host_memory(tensor.device.type, "the backend sends between CPUs")
        if order.has_callbacks():
            self._take_place(message)
        with self.lock:
            if (self.pending or comm.queue.unfinished) and (waits := self._waits_for(message)):
                message.start_after(waits)
            else:
                message.start()
            self.pending[message] = pinning.pin(tensor)
            comm.pause_fast_paths()
        return message

    def refuse(self, is_send: bool, peer: int, tag: int) -> None:
        """Stands in for a message that this rank could not post, so that the peer raises too."""
        with contextlib.suppress(AccelError):
            self.post(is_send, _REFUSED, peer, tag)

    def conflicts_with(self, plan: Plan) -> Callable[[], None] | None:
        """Returns a function to call before `plan` runs, if a message uses the same memory."""
        if not self.pending:
            return None
        self._sweep()
        waits = self._conflicts(plan.reads, plan.writes)
        return functools.partial(_call_all, waits) if waits else None

    def leave(self) -> None:
        """Tells the peers that if this rank is gone from now on, it has not died."""
        if self.comm.needs_order():
            self.mailbox.fail(LEFT, self.comm.rank)

    def close(self) -> None:
        """Closes the mailbox. Unfinished messages raise when they are waited for."""
        self._sweep()
        self.mailbox.close()
        for message in list(self.pending):
            message.finish(None, AccelError("this group was destroyed"))

    def _take_place(self, new: Message) -> None:
        """Lets earlier callbacks make their calls first, or raises if `new` itself is too late."""
        peers = (0, self.comm.size) if new.peer == ANYONE else (new.peer, new.peer + 1)
        uses = overtaking.uses_of([new.tensor], [] if new.is_send else [new.tensor])
        uses |= {overtaking.Use((id(self), new.is_send, new.tag), *peers, True)}
        order.await_callbacks(self, uses, chooser.GRACE_SECONDS)
        try:
            overtaking.check(order.current.strand.overtakers, uses)
        except AccelError:
            self.comm.break_off()  # the peer may have taken the wrong message already
            raise

    def _waits_for(self, new: Message) -> list[Callable[[], object]]:
        """Returns functions that wait for whatever must precede `new`."""
        if len(self.pending) >= self._sweep_at:
            self._sweep()
            self._sweep_at = max(_SWEEP_FROM, 2 * len(self.pending))
        waits: list[Callable[[], object]] = []
        for earlier in list(self.pending):
            if earlier.is_send == new.is_send:
                if earlier.tag != new.tag:
                    continue
                is_first = earlier.peer in (new.peer, ANYONE)
                # A message that has not started yet keeps its place among those of its tag.
                if (started := earlier.started) is not None and (is_first or new.peer == ANYONE):
                    waits.append(started.wait)
                # The earlier receive is matched first, so it must also be written first.
                if is_first and not new.is_send and overlaps(earlier.tensor, new.tensor):
                    waits.append(earlier.await_quietly)
            elif overlaps(earlier.tensor, new.tensor):
                waits.append(earlier.detach if earlier.is_send else earlier.await_quietly)
        queue = self.comm.queue
        for task in queue.pending():
            plan = task.plan
            if _any_overlap([new.tensor], plan.writes if new.is_send else plan.tensors):
                waits.append(functools.partial(queue.await_run, task))
        return waits

    def _conflicts(
        self, reads: Sequence[torch.Tensor], writes: Sequence[torch.Tensor]
    ) -> list[Callable[[], object]]:
        return [
            message.detach if message.is_send else message.await_quietly
            for message in list(self.pending)
            if _any_overlap([message.tensor], writes if message.is_send else [*reads, *writes])
        ]

    def _sweep(self) -> None:
        for message in list(self.pending):
            message.poll(0)


class Message(VisibleWork):
    """One send or receive, and its `Work`."""

    # `Messages.post` sets these. A constructor would add a tenth to the time of a small message.
    owner: Messages
    is_send: bool
    tensor: torch.Tensor
    peer: int
    tag: int
    #: The code of the tensor's dtype, and its number of elements.
    signature: tuple[int, int]
    #: A dense tensor on the CPU for the mailbox to use, unless `tensor` is one.
    copy: torch.Tensor | None = None

    #: If the message must wait for other calls, an event that is set once it has started.
    started: threading.Event | None = None
    _ticket: Any = None
    _is_done = False
    _error: BaseException | None = None
    _future: torch.futures.Future[Any] | None = None
    _on_done: tuple[Callable[[], None], ...] = ()

    def start(self) -> None:
        dense = self.tensor
        if self.copy is not None:
            dense = self.copy.copy_(dense) if self.is_send else self.copy
        kind, numel = self.signature
        self._ticket = self.owner.mailbox.post(
            self.is_send, self.peer, self.tag, kind, numel, dense.data_ptr(), dense.nbytes
        )

    def start_after(self, waits: Iterable[Callable[[], object]]) -> None:
        """Starts the message on another thread, once it has called all of `waits`."""
        started = self.started = threading.Event()

        def run() -> None:
            try:
                _call_all(waits)
                with self.owner.lock:
                    if not self._is_done:
                        self.owner.comm.check_usable()
                        self.start()
            except Exception as error:
                self.owner.comm.break_off()
                self.finish(None, error)
            finally:
                started.set()
                self.started = None

        threading.Thread(target=run, name="accel-message", daemon=True).start()

    def detach(self) -> None:
        """Returns once the tensor of this send may be overwritten."""
        if (started := self.started) is not None:
            started.wait()
        with self.owner.lock:
            if not self._is_done and self.copy is None:
                self.owner.mailbox.detach(self._ticket)

    def poll(self, seconds: float) -> bool:
        """Waits briefly for the message, and returns whether it has finished."""
        if (started := self.started) is not None and not started.wait(seconds):
            return self._is_done
        if not self._is_done and (match := self.owner.mailbox.wait(self._ticket, seconds)):
            self.finish(match, None)
        return self._is_done

    def finish(self, match: Match | None, error: BaseException | None) -> None:
        """Records the outcome, unless there is one, and lets go of the tensor's memory."""
        owner = self.owner
        with owner.lock:
            if self._is_done:
                return
            if match is not None:
                self.peer = match[0]
                if match[1:] != self.signature:
                    error = self._mismatch(match)
                elif self.copy is not None and not self.is_send:
                    flat.write_back(self.copy, self.tensor)
            if self._ticket is not None:
                owner.mailbox.forget(self._ticket)
            self._error, self._is_done = error, True
            pinning.unpin(owner.pending.pop(self))
        for callback in self._on_done:
            callback()

    def await_quietly(self, seconds: float | None = None) -> None:
        """Waits until the message has finished or failed, or raises after `seconds`."""
        awaited, entry = self.owner.comm.recorder.awaited, (threading.get_ident(), self)
        awaited.append(entry)
        try:
            self._await(seconds)
        finally:
            awaited.remove(entry)

    def _await(self, seconds: float | None) -> None:
        comm, start = self.owner.comm, time.monotonic()
        while not self.poll(min(_TICK_SECONDS, seconds or _TICK_SECONDS)):
            waited = time.monotonic() - start
            self._check_peers(waited > comm.timeout() and seconds is None)
            if seconds is not None and waited > seconds and not self._is_done:
                raise comm.members().error(
                    CollectiveTimeoutError,
                    f"{comm.members().name(self._peers())} did not match this"
                    f" {'send' if self.is_send else 'recv'} within {seconds:g} s;"
                    " it is still pending",
                    self._peers(),
                )

    @never_traced
    def wait(self, timeout: timedelta | None = None) -> bool:
        if self.owner.comm.messages is None and not self._is_done:
            raise AccelError("this process was forked from a rank, and cannot wait for its call")
        try:
            if timeout or not self.poll(_TICK_SECONDS):
                self.await_quietly(timeout.total_seconds() if timeout else None)
        except CollectiveTimeoutError:
            raise
        except BaseException:
            # `dist.recv` keeps no `Work`, so this message would take the place of the next one.
            self.owner.comm.break_off()
            self._check_peers(False)
            raise
        if self._error is not None:
            raise self._error
        return True

    def is_completed(self) -> bool:
        if not self.poll(0):
            self._check_peers(False)
        return self._is_done

    def exception(self) -> BaseException | None:
        return self._error

    def result(self) -> list[torch.Tensor]:
        self.wait()
        return [self.tensor]

    def source_rank(self) -> int:
        self.wait()
        return self.peer

    _source_rank = source_rank

    def make_future(self) -> torch.futures.Future[Any]:
        with self.owner.lock:
            if self._future is None:
                promise = Promise(for_cpp=True)
                self._future, position = promise.future, order.current.strand.next_position()
                with order.lock:
                    order.add_call(position, is_message=True)
                complete = functools.partial(self._complete, promise, position)
                threading.Thread(target=complete, name="accel-message", daemon=True).start()
        return self._future

    def _complete(self, promise: Promise, position: order.Position) -> None:
        try:
            self.await_quietly()
            with order.completing(position):
                promise.keep([self.tensor], self._error)
        finally:
            with order.lock:
                order.remove_call(position, is_message=True)

    def when_done(self, callback: Callable[[], None]) -> None:
        with self.owner.lock:
            if not self._is_done:
                self._on_done += (callback,)
                return
        callback()

    def _peers(self) -> list[int]:
        comm = self.owner.comm
        return [r for r in range(comm.size) if self.peer in (r, ANYONE) and r != comm.rank]

    def _check_peers(self, is_timed_out: bool) -> None:
        """Fails the group if this message cannot finish, and the message if the group failed."""
        comm, peers = self.owner.comm, self._peers()
        found = list(map(self.owner.mailbox.failure_of, peers))
        failures = [failure for failure in found if failure and failure[0] != LEFT]
        fault, culprits = None, peers
        if failures:
            fault, culprits = Fault(failures[0][0]), [failures[0][1]]
        elif all(found):
            fault = Fault.LOST
        elif is_timed_out:
            fault = Fault.TIMED_OUT
        # A peer may finish its side and then exit, so look at the message again after the peers.
        if self.poll(0):
            return
        if fault is not None:
            comm.fail(fault_error(fault, culprits, comm.members(), comm.timeout()))
        try:
            comm.check_usable()
        except AccelError as error:
            peer = "any rank" if self.peer == ANYONE else comm.members().name([self.peer])
            call = f"{'send to' if self.is_send else 'recv from'} {peer}, with tag {self.tag}"
            self.finish(None, with_sentence(error, f"This rank was in a {call}"))

    def _mismatch(self, match: Match) -> AccelError:
        members = self.owner.comm.members()
        peer, *theirs = match
        lines = [f"a send and its recv differ, for tag {self.tag}, and no tensor was changed:"]
        for rank, is_send, (kind, numel) in sorted(
            [(members.rank, self.is_send, self.signature), (peer, not self.is_send, theirs)]
        ):
            call = "a call with a bad argument; see the error raised there"
            if kind:
                name = dtypes.PLAIN_NAMES[dtypes.ALL[kind - 1]]
                call = (
                    f"{'send' if is_send else 'recv'} of {name}, {numel} element{'s'[: numel != 1]}"
                )
            lines.append(f"  {members.name([rank])}: {call}")
        return members.error(CollectiveMismatchError, "\n".join(lines), [peer])


# The tensor of a message that stands in for a bad call. Its dtype's code is 0, which matches none.
_REFUSED = torch.empty(0, dtype=torch.bits8, device="cpu")


def _any_overlap(ones: Iterable[torch.Tensor], others: Sequence[torch.Tensor]) -> bool:
    return any(overlaps(one, other) for one in ones for other in others)


def _call_all(functions: Iterable[Callable[[], object]]) -> None:
    for function in functions:
        function()
