"""Takes snapshots of this rank, from accel's recorders, torch's, and the main thread's stack."""

import importlib
import math
import os
import re
import socket
import sys
import threading
import time
import traceback
import zlib
from collections.abc import Hashable, Iterator
from types import FrameType
from typing import Any

from ..base import c10d_internals, c10d_messages, c10d_records, collector
from ..base.c10d_records import Group
from ..comm.communicator import Communicator, communicators
from ..comm.mailbox import ANYONE
from ..comm.signature import Signature
from ..ops import Collective
from .snapshots import CREATION, Snapshot, Wait, to_runs

#: A call counts as a wait once it has lasted this long. A shorter one is the job making progress.
SETTLED_SECONDS = 0.5
_FRAMES, _STARTS = 12, 1024
# How long the answer to a question stays in the snapshots.
_DETAIL_SECONDS = 3
# A vendor's package may have a flight recorder of its own. These modules read them, by package.
_READERS = {"torch_npu": "accel.backends.npu.recorder"}
# The calls whose tensors have one size on all ranks.
_EVEN = re.compile("all_?reduce|broadcast|all_?gather|reduce_scatter")
_DTYPES = {"Float": "float32", "Double": "float64", "Half": "float16", "Long": "int64"}
_DTYPES |= {"Int": "int32", "Byte": "uint8", "Char": "int8", "Short": "int16"}

# torch's recorders keep the backends of earlier worlds, whose groups had the same names.
_ended: set[tuple[str, int]] = set()


def forget_world() -> None:
    _ended.update(c10d_records.progress())


class Observer:
    """One thread at a time may use it. It measures a wait from when it first sees it."""

    def __init__(self, rank: int, read_after: float) -> None:
        """Unasked, it reads torch's recorders only for a call that lasts `read_after` seconds."""
        self._rank, self._host, self._read_after = rank, socket.gethostname(), read_after
        #: The stateless groups whose members are all ranks of this job, by name.
        self.stateless: dict[str, Group] = {}
        self._groups: dict[str, Group] = {}
        self._groups_made: object = None
        #: When each pending call was first seen, by the monotonic clock and by the wall clock.
        self._first_seen: dict[Hashable, tuple[float, float]] = {}
        self._seen: dict[Hashable, tuple[float, float]] = {}
        self._now = 0.0, 0.0
        #: torch's entries, and the pending calls for which they were read.
        self._entries: list[dict[str, Any]] = []
        self._entries_for: set[Hashable] = set()
        self._starts: dict[str, tuple[int, list[int]]] = {}
        self._asked_at = -math.inf
        self._readers = [
            importlib.import_module(name).Reader()
            for package, name in _READERS.items()
            if package in sys.modules
        ]

    @collector.paused()
    def observe(self, *, in_detail: bool = False) -> Snapshot:
        """Returns a snapshot. Only one `in_detail` is sure to have every lane, and `starts`."""
        made = c10d_internals.groups_made(), self.stateless.copy()
        if in_detail or self._groups_made != made:
            self._groups_made, self._groups = made, c10d_records.groups() | made[1]
        self._first_seen, self._seen = self._seen, {}
        self._now = time.monotonic(), time.time()
        self._asked_at = time.monotonic() if in_detail else self._asked_at
        reached: dict[str, int] = {}
        in_kernels = list(self._kernels_waits())
        is_blocked = any(wait.seconds >= SETTLED_SECONDS for wait in in_kernels)
        waits = [
            *self._accels_waits(reached),
            *in_kernels,
            *self._torchs_waits(reached, in_detail, is_blocked),
            *(wait for reader in self._readers for wait in self._vendors_waits(reader, reached)),
            *self._blocking_messages(),
            *self._creations(reached),
        ]
        if in_detail:
            self._starts = self._recent_starts()
        starts = self._starts if self._was_asked() else {}
        return Snapshot(self._rank, self._host, os.getpid(), reached, waits, _stack(), starts)

    def timeout_of(self, wait: Wait) -> float:
        """Returns after how many seconds accel will end `wait` with an error, if it will."""
        comms = (comm for group, comm in self._communicators() if _lane(group) == wait.lane)
        return next((comm.timeout() for comm in comms), math.inf)

    def _was_asked(self) -> bool:
        return time.monotonic() - self._asked_at < _DETAIL_SECONDS

    def _age(self, key: Hashable) -> tuple[float, float]:
        """Notes that the call `key` is pending. Returns its `since` and its `seconds`."""
        first = self._seen[key] = self._first_seen.get(key, self._now)
        return first[1], round(self._now[0] - first[0], 2)

    def _communicators(self) -> Iterator[tuple[Group, Communicator]]:
        for group in self._groups.values():
            if comm := communicators.get(group.identity):
                yield group, comm

    def _accels_waits(self, reached: dict[str, int]) -> Iterator[Wait]:
        for group, comm in self._communicators():
            lane, recorder = _lane(group), comm.recorder
            if record := recorder.running():
                call, age = _describe(record.signature), self._age((lane, record.number))
                ranks = to_runs(group.ranks)
                yield Wait(lane, record.number, call, group.title, ranks, *age, recorder.is_quiet)
            reached[lane] = recorder.entered
            for thread, message in list(recorder.awaited):
                peer = None if message.peer == ANYONE else message.peer
                if self._holds_up_the_rank(thread, message):
                    yield self._message(message, group, message.is_send, peer, message.tag)

    def _kernels_waits(self) -> Iterator[Wait]:
        for group, comm in self._communicators():
            for purpose, current_wait in comm.recorder.kernels.copy().items():
                began, awaited = current_wait()
                # A kernel's programs may also wait for each other.
                if peers := to_runs({group.ranks[peer] for peer in awaited} - {self._rank}):
                    call, age = f"a kernel of {purpose}", self._age((group.name, purpose, began))
                    yield Wait(_lane(group), 0, call, group.title, peers, *age)

    def _blocking_messages(self) -> Iterator[Wait]:
        for thread, frame, (identity, *message) in c10d_messages.blocked():
            for group in self._groups.values():
                if group.identity == identity and self._holds_up_the_rank(thread, _mark(frame)):
                    yield self._message(_mark(frame), group, *message)  # type: ignore[arg-type]

    def _holds_up_the_rank(self, thread: int, message: Hashable) -> bool:
        """Returns False for a thread that listens for a message while another makes the calls."""
        if thread == threading.main_thread().ident:
            return True
        entered = [comm.recorder.entered for _, comm in self._communicators()]
        calls = sum(entered) + sum(last for last, _ in c10d_records.progress().values())
        # The two ages differ once the number of calls has changed during the wait.
        return self._age((message, calls)) == self._age(message)

    def _creations(self, reached: dict[str, int]) -> Iterator[Wait]:
        """Counts the creation of a group as the only call on a lane of its own."""
        if self._was_asked():
            reached |= {_creation_lane(group): 1 for group in self._groups.values()}
        for frame, group, needed in c10d_records.groups_being_made():
            reached[lane := _creation_lane(group)] = 1
            yield Wait(lane, 1, CREATION, group.title, to_runs(needed), *self._age(_mark(frame)))

    def _message(
        self, key: Hashable, group: Group, is_send: bool, peer: int | None, tag: int
    ) -> Wait:
        call = "send" if is_send else "recv" if peer is not None else "recv from any rank"
        peers = to_runs(group.ranks if peer is None else [group.ranks[peer]])
        return Wait(_lane(group), 0, f"{call} (tag {tag})", group.title, peers, *self._age(key))

    def _torchs_waits(
        self, reached: dict[str, int], in_detail: bool, is_blocked: bool
    ) -> Iterator[Wait]:
        """`is_blocked` says that the device is waiting in one of accel's kernels."""
        # A host's calls may finish out of order, so there a change of either number is progress.
        marks: dict[Hashable, Hashable] = {
            key: (key, done, last if key[0] == c10d_records.HOST else 0)
            for key, (last, done) in c10d_records.progress().items()
            # NCCL numbers its messages apart from its collectives, so `last` may be the smaller.
            if (last > done if key[0] == c10d_records.HOST else last != done) and key not in _ended
        }
        connecting = self._connecting()
        marks |= {mark: mark for mark in connecting}
        ages = {key: self._age(mark) for key, mark in marks.items()}
        settled: set[Hashable] = {marks[key] for key in ages if ages[key][1] >= SETTLED_SECONDS}
        is_overdue = any(seconds >= self._read_after for _, seconds in ages.values())
        if in_detail or (is_overdue and not settled <= self._entries_for):
            self._entries, self._entries_for = self._read_entries(), settled
        elif not settled and not self._was_asked():
            self._entries = []
        waiting = set()
        for entry in self._entries:
            key, number = (entry["recorder"], entry["pg_id"]), entry["collective_seq_id"]
            is_pending = not entry["retired"] and key in ages
            # A host runs ahead of its device, which starts no call while an earlier one is pending.
            if is_pending and is_blocked:
                continue
            reached[entry["lane"]] = number
            if is_pending and key not in waiting and marks[key] in self._entries_for:
                waiting.add(key)
                is_blocked = entry["recorder"] != c10d_records.HOST
                yield _wait_in(entry, ages[key])
        for mark, (group, call) in connecting.items():
            if mark in self._entries_for and not waiting:
                yield self._wait_to_connect(group, call, reached, ages[mark])

    def _vendors_waits(self, reader: Any, reached: dict[str, int]) -> Iterator[Wait]:
        blocked = {identity for _, identity, _ in c10d_records.blocking_collectives()}
        for name, entered, pending, number, peers in reader.progress(blocked):
            lane = f"{name}/{reader.library}"
            reached[lane] = entered
            if pending and (group := self._groups.get(name)):
                age, call = self._age((lane, pending)), "messages" if peers else "collective"
                ranks = to_runs({group.ranks[peer] for peer in peers} or group.ranks)
                if age[1] >= reader.lag_seconds:
                    yield Wait(lane, number, call, group.title, ranks, *age)

    def _connecting(self) -> dict[Hashable, tuple[Group, str]]:
        """Returns the collectives on a device's library that keep a thread of the host."""
        groups = {group.identity: group for group in self._groups.values() if group.library}
        return {
            _mark(frame): (groups[identity], call)
            for frame, identity, call in c10d_records.blocking_collectives()
            if identity in groups
        }

    def _wait_to_connect(
        self, group: Group, call: str, reached: dict[str, int], age: tuple[float, float]
    ) -> Wait:
        lane = f"{group.name}/{group.library}"
        last = next((entry for entry in self._entries[::-1] if entry["lane"] == lane), None)
        if last and not last["retired"]:
            return _wait_in(last, age)
        # A group's first call is recorded only once the ranks have connected.
        number = reached[lane] = reached.get(lane, 0) + 1
        return Wait(lane, number, call, group.title, to_runs(group.ranks), *age)

    def _read_entries(self) -> list[dict[str, Any]]:
        found = []
        for entry in c10d_records.entries():
            group, recorder = self._groups.get(entry["process_group"][0]), entry["recorder"]
            # torch's recorder may repeat what accel's own has.
            if group and not (group.is_accels and recorder == c10d_records.HOST):
                lane = f"{group.name}/{entry['profiling_name'].partition(':')[0]}"
                if (recorder, entry["pg_id"]) not in _ended:
                    found.append(entry | {"group": group, "lane": lane})
        return found

    def _recent_starts(self) -> dict[str, tuple[int, list[int]]]:
        by_lane = {
            _lane(group): {record.number: record.started for record in comm.recorder.last()}
            for group, comm in self._communicators()
        }
        for entry in self._entries:
            if not entry["is_p2p"]:
                calls = by_lane.setdefault(entry["lane"], {})
                calls[entry["collective_seq_id"]] = entry["time_created_ns"]
        share, starts = _STARTS // max(len(by_lane), 4), {}
        for lane, calls in by_lane.items():
            first = last = max(calls, default=0)
            while first - 1 in calls and last - first + 1 < share:
                first -= 1
            if calls:
                starts[lane] = first, [calls[n] // 1000 for n in range(first, last + 1)]
        return starts


def _mark(frame: FrameType) -> Hashable:
    """Identifies a call by a mark on its frame, whose address the next call's frame may have."""
    mark: Hashable = frame.f_locals.setdefault("accel's mark", object())
    return mark


def _lane(group: Group) -> str:
    return f"{group.name}/accel"


def _creation_lane(group: Group) -> str:
    # Ranks that disagree about their calls of `new_group` give one name to different groups.
    return f"{group.name}/{zlib.crc32(repr(to_runs(group.ranks)).encode()):x}"


def _describe(signature: Signature | None) -> str:
    if signature is None:
        return "set-up or transfer"
    name = signature.collective.label
    is_bare = signature.collective is Collective.BARRIER or not signature.numel
    return name if is_bare else f"{name} ({signature.kind}, {signature.numel})"


def _wait_in(entry: dict[str, Any], age: tuple[float, float]) -> Wait:
    """Describes an entry of torch's, whose name is like "gloo:barrier" or "nccl:recv 1<-0"."""
    group, name = entry["group"], entry["profiling_name"].partition(":")[2]
    if message := re.fullmatch(r"(send|recv) \d+(?:->|<-)(\d+)", name):
        peers = to_runs(group.ranks[int(message[2]) :][:1])
        return Wait(entry["lane"], 0, message[1], group.title, peers, *age)
    if _EVEN.search(name) and entry["input_dtypes"]:
        dtype, numel = entry["input_dtypes"][0], sum(map(math.prod, entry["input_sizes"]))
        name += f" ({_DTYPES.get(dtype, dtype.lower())}, {numel})"
    number, ranks = entry["collective_seq_id"], to_runs(group.ranks)
    return Wait(entry["lane"], number, name, group.title, ranks, *age)


def _stack() -> list[tuple[str, int, str]]:
    """Returns the main thread's innermost frames, without those of accel and of torch.

    The very last is always kept. A data loader's wait would otherwise show only its caller.
    """
    frame = sys._current_frames().get(threading.main_thread().ident or 0)
    found = []
    for each, line in traceback.walk_stack(frame) if frame else ():
        package = str(each.f_globals.get("__name__")).partition(".")[0]
        if each is frame or package not in ("accel", "torch"):
            found.append((each.f_code.co_filename[-200:], line or 0, each.f_code.co_name[:80]))
        if len(found) == _FRAMES:
            break
    return found[::-1]
