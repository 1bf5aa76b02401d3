"""Watches this rank for a stall, and answers the other ranks' questions.

It runs on threads of its own, and whatever fails there costs only the report. A "pause" is a time
in which they could not run, as the process was stopped or another thread held the GIL.
"""

import atexit
import contextlib
import math
import os
import sys
import threading
import time
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch.distributed as dist

from ..base import c10d_internals, c10d_messages, c10d_records, host, log, network, settings
from ..comm import faults
from ..errors import AccelError
from ..launcher import launch_info
from . import boards, observer
from .analysis import analyse
from .boards import Board, Job, Notice
from .report import finding_of
from .responder import Responder
from .snapshots import Finding, Snapshot, Wait

_TICK_SECONDS = 0.25
# The ranks must have waited for this long before their snapshots show it.
_EARLIEST_SECONDS = 1.0
# A diagnosis takes a moment, so it starts this long before the stall's report or the timeout.
_BEFORE_REPORT, _BEFORE_TIMEOUT = 1.0, 4.0
# Reading torch's recorder holds the GIL for a while, so a healthy job should not cause that.
_READ_TORCHS_AFTER = 5.0
# A stall's report is out this long after the threshold, and a later stall may then have its own.
_REPORT_SECONDS = 3.0
# How long a finding can still explain a timeout.
_FRESH_SECONDS = 10.0
# Ranks that were paused together get this long to post again, or they would look silent.
_AFTER_PAUSE = 1.0


class Watcher:
    def __init__(self, job: Job, rank: int, stall_seconds: float) -> None:
        self.job, self.rank, self._stall_seconds = job, rank, stall_seconds or math.inf
        read_after = min(_READ_TORCHS_AFTER, self._stall_seconds - _BEFORE_REPORT)
        self._observer, self._observing = observer.Observer(rank, read_after), threading.Lock()
        self.stateless = self._observer.stateless
        self._board = Board() if sys.platform == "linux" else None
        self._responder = Responder(job, rank, self._observe) if job.store else None
        self._threads: list[threading.Thread] = []
        self._inquiry: threading.Thread | None = None
        self._is_stopped = threading.Event()
        self._world: weakref.ref[Any] | None = None
        #: The current waits, each with the seconds after which it is still to be diagnosed.
        self._due: dict[tuple[str, int, float], list[float]] = {}
        self._finding: tuple[float, Finding] | None = None
        #: When the last complete tick began, when the last pause ended, and how long it was.
        self._ticked, self._resumed, self._pause_seconds = time.monotonic(), -math.inf, 0.0

    def start(self) -> None:
        self._threads.append(self._spawn("accel-watcher", self._watch))
        if self._responder:
            self._threads.append(self._spawn("accel-store", self._responder.run))

    def stop(self) -> None:
        self._halt()
        # A thread that is still inside torch when Python exits may abort the process.
        for thread in (*self._threads, self._inquiry):
            if thread and thread is not threading.current_thread():
                thread.join(1)

    def disown(self) -> None:
        """Closes what a forked child has inherited, so that it is not taken for the rank."""
        for each in (self._board, self._responder and self._responder.connection):
            if each:
                each.close()

    def recent_finding(self) -> Finding | None:
        made, finding = self._finding or (-math.inf, None)
        return finding if time.monotonic() - made < _FRESH_SECONDS else None

    def _halt(self) -> None:
        self._is_stopped.set()
        if self._responder:
            self._responder.stop()

    def _spawn(self, name: str, function: Callable[[], None]) -> threading.Thread:
        def run() -> None:
            try:
                function()
            except Exception:
                log.logger.debug("%s has ended", name, exc_info=True)

        thread = threading.Thread(target=run, name=name, daemon=True)
        thread.start()
        return thread

    def _observe(self, in_detail: bool) -> Snapshot:
        with self._observing:
            mine = self._observer.observe(in_detail=in_detail)
        # A wait that grew old during a pause may not have had its report yet.
        over = self._stall_seconds + _REPORT_SECONDS + self._recent_pause()
        waits = [w._replace(is_quiet=w.is_quiet or w.seconds > over) for w in mine.waits]
        return mine._replace(waits=waits).shortened()

    def _recent_pause(self) -> float:
        """Returns the length of a pause that has just ended, or 0."""
        now = time.monotonic()
        if (gap := now - self._ticked) > boards.SILENT_SECONDS:
            return gap
        return self._pause_seconds if now < self._resumed + _REPORT_SECONDS else 0

    def _watch(self) -> None:
        answered = 0.0
        try:
            while not self._is_stopped.is_set() and not self._has_world_ended():
                try:
                    answered = self._tick(answered)
                except Exception:
                    # torch's tables may change while they are read, so try again.
                    log.logger.debug("could not observe this rank", exc_info=True)
                self._is_stopped.wait(_TICK_SECONDS)
        finally:
            self._halt()
            board, self._board = self._board, None
            if board:
                board.close()

    def _has_world_ended(self) -> bool:
        world = c10d_internals.default_group()
        if self._world is None:
            self._world = world and weakref.ref(world)
        elif world is None or world is not self._world():
            if world is None:
                observer.forget_world()
            return True
        return False

    def _tick(self, answered: float) -> float:
        """Posts a snapshot, and starts a diagnosis if one is due. Returns the question's time."""
        now = time.monotonic()
        if now - self._ticked > boards.SILENT_SECONDS:
            self._resumed, self._pause_seconds = now, now - self._ticked
        asked = self._board.question() if self._board else 0.0
        mine = self._observe(in_detail=asked != answered)
        if self._board:
            self._board.post(Notice(self.job, mine, time.monotonic(), asked, self.recent_finding()))
        waits = {_key(wait): wait for wait in mine.waits if wait.seconds >= _EARLIEST_SECONDS}
        self._due = {
            key: self._due[key] if key in self._due else self._schedule(wait)
            for key, wait in waits.items()
        }
        self._ticked = now
        for key, wait in waits.items():
            due = self._due[key]
            if due and wait.seconds >= due[0] and not (self._inquiry and self._inquiry.is_alive()):
                is_stall = due.pop(0) == self._stall_seconds - _BEFORE_REPORT
                self._inquire(wait, is_stall and not wait.is_quiet)
        return asked

    def _schedule(self, wait: Wait) -> list[float]:
        timeout = self._observer.timeout_of(wait)
        return sorted({self._stall_seconds - _BEFORE_REPORT, timeout - _BEFORE_TIMEOUT})

    def _inquire(self, wait: Wait, is_stall: bool) -> None:
        began = time.monotonic() - wait.seconds

        def inquire() -> None:
            if not (finding := self._finding_for(wait, began)):
                return
            self._finding = time.monotonic(), finding
            if is_stall and finding.reporter == self.rank:
                self._is_stopped.wait(began + self._stall_seconds - time.monotonic())
                if self._is_waiting_in(wait):
                    text = "\n".join(finding.lines)
                    log.logger.warning("accel: stalled for %g s. %s", self._stall_seconds, text)

        self._inquiry = self._spawn("accel-diagnosis", inquire)

    def _finding_for(self, wait: Wait, began: float) -> Finding | None:
        """Diagnoses `wait`, and again after a pause. Returns None if it ended across that pause."""
        resumed = self._resumed
        first = self._diagnose(began)
        self._await_tick()
        if self._resumed == resumed:
            return first
        if not self._is_waiting_in(wait):
            return None
        # The snapshots are from before the pause, or the deadlines for them ran out during it.
        second = self._diagnose(began)
        # It has no reporter if ranks that did not pause count the stall as reported by now.
        return second if second.reporter >= 0 else second._replace(reporter=first.reporter)

    def _is_waiting_in(self, wait: Wait) -> bool:
        self._await_tick()
        return _key(wait) in self._due and not self._is_stopped.is_set()

    def _await_tick(self) -> None:
        """Just after a pause, waits for the tick that notices it and updates the waits."""
        earliest = time.monotonic() - boards.SILENT_SECONDS
        while self._ticked < earliest and not self._is_stopped.is_set():
            self._is_stopped.wait(0.05)

    def _diagnose(self, began: float) -> Finding:
        since = max(began + observer.SETTLED_SECONDS, self._resumed + _AFTER_PAUSE)
        self._is_stopped.wait(since - time.monotonic())
        responder = self._responder
        future = responder and responder.request(since)
        snapshots = boards.snapshots_of(self.job, boards.ask_all(self.job))
        if responder and future and (finding := responder.result(future)):
            return finding
        if snapshots[self.rank].silence:
            snapshots[self.rank] = self._observe(in_detail=True)
        return finding_of(analyse(snapshots))


def _key(wait: Wait) -> tuple[str, int, float]:
    return wait.lane, wait.number, wait.since


_current: Watcher | None = None


def start(store: dist.Store, rank: int, size: int) -> None:
    """Starts to watch the default group, which may be about to be created.

    Raises only if ACCEL_STALL_SECONDS is invalid.
    """
    global _current
    stall_seconds = settings.stall_seconds()
    try:
        stop()
        if not dist.is_initialized():
            observer.forget_world()
        if size < 2:
            return
        name = store.compare_set("accel/diagnosis/job", "", network.unique_name())
        is_on_one_host = sys.platform == "linux" and _local_world_size() == size
        address = None if is_on_one_host else c10d_records.address_of(store)
        job = Job(host.fingerprint(repr(name)), size, address, is_on_one_host)
        c10d_messages.wrap()
        _current = Watcher(job, rank, stall_seconds)
        _current.start()
    except Exception:
        log.logger.debug("cannot watch this job", exc_info=True)


def job_and_rank() -> list[Any]:
    """Returns the watched job's id and this process's rank in it, or two Nones."""
    return [None, None] if (watcher := _current) is None else [watcher.job.id, watcher.rank]


def watch_stateless(group: dist.ProcessGroup, name: str, title: str, places: Sequence[Any]) -> None:
    """Watches a stateless group too, if all its members are ranks of this job.

    `places` has each member's `job_and_rank()`.
    """
    jobs, ranks = zip(*places, strict=True)
    watcher = _current
    if watcher and set(jobs) == {watcher.job.id} and len(set(ranks)) == len(ranks):
        watcher.stateless[name] = c10d_records.Group(id(group), name, title, list(ranks), False)
        weakref.finalize(group, watcher.stateless.pop, name)


def _local_world_size() -> int | None:
    with contextlib.suppress(AccelError):
        return launch_info().local_world_size
    return None


@atexit.register
def stop() -> None:
    global _current
    watcher, _current = _current, None
    if watcher:
        watcher.stop()


def _explain_timeout() -> tuple[str, list[int]] | None:
    """Returns the report and the causes for a timeout that is being raised, if they are known."""
    if (watcher := _current) is None:
        return None
    finding = watcher.recent_finding()
    if finding is None:
        # A rank that came later than the others has not asked yet.
        with contextlib.suppress(OSError):
            notices = boards.read_all(watcher.job).values()
            finding = next((notice.finding for notice in notices if notice.finding), None)
    if finding is None or not finding.root_cause_ranks:
        return None
    return "\n".join(finding.lines), finding.root_cause_ranks


def _disown_after_fork() -> None:
    global _current
    watcher, _current = _current, None
    if watcher:
        watcher.disown()


faults.explain_timeout = _explain_timeout
os.register_at_fork(after_in_child=_disown_after_fork)
