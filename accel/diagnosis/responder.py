"""Takes one rank's part in the exchange between hosts, on a thread that the store may block."""

import contextlib
import math
import os
import queue
import socket
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, wait

from ..base import log
from ..base.store_socket import StoreSocket
from . import boards
from .exchange import ANSWER_SECONDS, POLL_SECONDS, Exchange
from .snapshots import Finding, Silence, Snapshot

# The store counts as unreachable if it has answered nothing for this long.
_UNREACHABLE_SECONDS = 2.0
# After this long without a finding, the rank that asked may have stopped, so another asks again.
_OVERDUE_SECONDS = 3.0
# How long a rank waits for a finding. It leaves time for that second question.
_PUBLISH_SECONDS = 6.0
_BUSY_POLL_SECONDS = 0.2
# The age of a board that explains why its rank does not answer. It counts only if that is so.
_STALE_SECONDS = 0.6


class Responder:
    def __init__(self, job: boards.Job, rank: int, observe: Callable[[bool], Snapshot]) -> None:
        """`observe` takes a snapshot of this rank, in detail if its argument is true."""
        self._job, self._observe = job, observe
        self._host_and_pid = Snapshot.silent(
            rank, Silence.NO_ANSWER, socket.gethostname(), os.getpid()
        )
        self.connection: StoreSocket | None = None
        self._wake, self._is_stopped = threading.Event(), False
        self._requests: queue.SimpleQueue[tuple[float, Future[Finding]]] = queue.SimpleQueue()
        self._heard = self._requested = time.monotonic()

    def request(self, since: float) -> Future[Finding]:
        """Asks for a finding that has seen this rank at the monotonic time `since`, or later."""
        future, self._requested = Future[Finding](), time.monotonic()
        self._requests.put((since, future))
        self._wake.set()
        return future

    def result(self, future: Future[Finding]) -> Finding | None:
        """Waits for the finding for the whole job. Returns None if the store gives none."""
        while not wait([future], 0.05).done:
            deadline = min(self._requested + _PUBLISH_SECONDS, self._heard + _UNREACHABLE_SECONDS)
            if self._is_stopped or time.monotonic() > deadline:
                future.cancel()
                return None
        return future.result()

    def stop(self) -> None:
        self._is_stopped = True
        self._wake.set()
        if self.connection:
            self.connection.interrupt()

    def run(self) -> None:
        assert self._job.store is not None
        self.connection = StoreSocket(self._job.store)
        with contextlib.closing(self.connection):
            self._respond(Exchange(self.connection, self._job))

    def _respond(self, exchange: Exchange) -> None:
        # This answers no question. It tells where the rank runs, should it fall silent.
        exchange.answer(-1, self._host_and_pid, {})
        answered, answered_at = 0, -math.inf
        # The questions whose finding this rank awaits, and for which it must publish one.
        awaited = asked = 0
        asked_at, future = 0.0, Future[Finding]()
        # How recent the answers must be, if this rank has yet to choose a question to await.
        since: float | None = None
        has_repeated = False
        while not self._is_stopped:
            self._wake.clear()
            number, now = max(exchange.question(), answered), time.monotonic()
            self._heard = now
            while not self._requests.empty():
                earliest, request = self._requests.get()
                # A question that nobody awaits would give the next stall answers from too early.
                if request.set_running_or_notify_cancel():
                    future, since, has_repeated = request, earliest, False
            if since is not None:
                if number == answered and answered_at < max(since, now - _OVERDUE_SECONDS):
                    number += 1
                    if exchange.ask(number):
                        asked, asked_at = number, now
                # After a second question, a late finding for the first will still do.
                if not has_repeated:
                    awaited = number
                since = None
            if number > answered:
                answered, answered_at = number, now
                self._answer(exchange, number)
            if asked and now > asked_at + ANSWER_SECONDS:
                exchange.conclude(asked, list(boards.read_all(self._job).values()))
                asked = 0
            if awaited and (finding := exchange.finding(awaited)):
                future.set_result(finding)
                awaited = 0
            if now > answered_at + _PUBLISH_SECONDS:
                awaited = 0
            if awaited and not has_repeated and now > answered_at + _OVERDUE_SECONDS:
                since, has_repeated = now, True
            self._wake.wait(_BUSY_POLL_SECONDS if awaited or asked else POLL_SECONDS)

    def _answer(self, exchange: Exchange, number: int) -> None:
        # torch's tables may change while they are read, so try again.
        for _ in range(3):
            try:
                mine, neighbours = self._observe(True), self._silent_neighbours()
            except Exception:
                log.logger.debug("could not observe this rank", exc_info=True)
            else:
                return exchange.answer(number, mine, neighbours)

    def _silent_neighbours(self) -> dict[int, Silence]:
        now = time.monotonic()
        return {
            each.snapshot.rank: each.snapshot.silence or Silence.HOLDS_GIL
            for each in boards.read_all(self._job).values()
            if each.snapshot.silence or now - each.written > _STALE_SECONDS
        }
