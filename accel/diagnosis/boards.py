"""Lets a host's processes read each rank's latest snapshot, even if that rank is stopped.

A rank's board is an anonymous file, which others find and open through /proc. So only the job's
user can read it, and the kernel frees it when the rank exits.
"""

import contextlib
import ctypes
import json
import os
import struct
import time
import zlib
from collections.abc import Iterator
from typing import Any, NamedTuple

from ..base import host
from .snapshots import (
    MALFORMED,
    MAX_BYTES,
    Finding,
    Silence,
    Snapshot,
    parse_finding,
    parse_snapshot,
    printable,
)

_NAME = "rank-of-accel"
# A board starts with the time of the latest question. A length, a checksum and JSON follow.
_QUESTION, _HEAD = struct.Struct("d"), struct.Struct("II")
#: A rank whose board is this old cannot run Python. Its watcher writes four times a second.
SILENT_SECONDS = 1.5


class Job(NamedTuple):
    id: str
    size: int
    #: The address of its TCP store, if its ranks answer questions there.
    store: tuple[str, int] | None
    is_on_one_host: bool


class Notice(NamedTuple):
    """What a board holds. Its times are from `time.monotonic`."""

    job: Job
    snapshot: Snapshot
    written: float
    #: The time of the latest question that the snapshot answers.
    answered: float
    #: The rank's own finding, if it has a recent one.
    finding: Finding | None


class Board:
    """This rank's board."""

    def __init__(self) -> None:
        # Some builds of Python lack os.memfd_create.
        self._fd = ctypes.CDLL(None, use_errno=True).memfd_create(_NAME.encode(), 1)  # MFD_CLOEXEC
        if self._fd < 0:
            raise OSError(ctypes.get_errno(), "cannot create an anonymous file")
        os.fchmod(self._fd, 0o600)
        os.pwrite(self._fd, _QUESTION.pack(0), 0)

    def question(self) -> float:
        return float(_QUESTION.unpack(os.pread(self._fd, _QUESTION.size, 0))[0])

    def post(self, notice: Notice) -> None:
        text = json.dumps(notice).encode()
        os.pwrite(self._fd, _HEAD.pack(len(text), zlib.crc32(text)) + text, _QUESTION.size)

    def close(self) -> None:
        os.close(self._fd)


def read_all(job: Job | None = None) -> dict[str, Notice]:
    """Returns the notices of the job's ranks on this host, or of all jobs, by their path."""
    notices = {path: notice for path in _paths() if (notice := _read(path))}
    return {path: each for path, each in notices.items() if job is None or each.job.id == job.id}


def ask_all(job: Job | None = None) -> list[Notice]:
    """Asks for snapshots in detail. Returns once each rank has answered or is silent."""
    asked, notices = time.monotonic(), read_all(job)
    for path in notices:
        with contextlib.suppress(OSError), _opened(path, os.O_WRONLY) as fd:
            os.pwrite(fd, _QUESTION.pack(time.monotonic()), 0)
    while time.monotonic() < asked + SILENT_SECONDS + 0.5:
        late = [p for p, n in notices.items() if n.answered < asked and not n.snapshot.silence]
        if not late:
            break
        time.sleep(0.05)
        for path in late:
            if notice := _read(path):
                notices[path] = notice
            else:
                del notices[path]
    return list(notices.values())


def _paths() -> Iterator[str]:
    for pid in filter(str.isdecimal, os.listdir("/proc") if os.path.isdir("/proc") else ()):
        with contextlib.suppress(OSError):
            if os.stat(f"/proc/{pid}").st_uid == os.geteuid():
                paths = (f"/proc/{pid}/fd/{fd}" for fd in os.listdir(f"/proc/{pid}/fd"))
                yield from filter(_is_board, paths)


def _is_board(path: str) -> bool:
    with contextlib.suppress(OSError):
        return os.readlink(path).startswith(f"/memfd:{_NAME}")
    return False


@contextlib.contextmanager
def _opened(path: str, mode: int) -> Iterator[int]:
    """Opens a board. Its descriptor may be reused at any moment, so check what it leads to."""
    handle = os.open(path, os.O_PATH)
    try:
        if not _is_board(f"/proc/self/fd/{handle}"):
            raise FileNotFoundError(path)
        fd = os.open(f"/proc/self/fd/{handle}", mode)
    finally:
        os.close(handle)
    try:
        yield fd
    finally:
        os.close(fd)


def _read(path: str) -> Notice | None:
    # The checksum fails if the rank is writing.
    for _ in range(3):
        with (
            contextlib.suppress(OSError, struct.error, *MALFORMED),
            _opened(path, os.O_RDONLY) as fd,
        ):
            data = os.pread(fd, 2 * MAX_BYTES, _QUESTION.size)
            length, checksum = _HEAD.unpack_from(data)
            text = data[_HEAD.size :][:length]
            if zlib.crc32(text) == checksum:
                return _parse(json.loads(text), int(path.split("/")[2]))
        time.sleep(0.001)
    return None


def _parse(fields: Any, holder: int) -> Notice | None:
    """Returns None if the process `holder` only has the board open, as a reader does."""
    (name, size, store, is_on_one_host), snapshot, written, answered, finding = fields
    snapshot, status = parse_snapshot(snapshot, size), host.read(f"proc/{holder}/status")
    facts = dict(line.partition(":")[::2] for line in status.splitlines())
    # In a container, the rank knows itself by the last of these ids.
    if int(facts.get("NSpid", str(holder)).split()[-1]) != snapshot.pid:
        return None
    if facts.get("State", "").strip()[:1] in ("T", "t"):
        snapshot = snapshot._replace(silence=Silence.STOPPED)
    elif time.monotonic() - written > SILENT_SECONDS:
        snapshot = snapshot._replace(silence=Silence.HOLDS_GIL)
    job = Job(printable(name), size, store and (store[0], store[1]), is_on_one_host)
    return Notice(job, snapshot, written, answered, finding and parse_finding(finding, size))


def snapshots_of(job: Job, notices: list[Notice]) -> list[Snapshot]:
    """Returns a snapshot for every rank of `job`, in order, from this host's notices alone."""
    found = {each.snapshot.rank: each.snapshot for each in notices if each.job.id == job.id}
    silence = Silence.GONE if job.is_on_one_host else Silence.NOT_ASKED
    return [found.get(rank) or Snapshot.silent(rank, silence) for rank in range(job.size)]
