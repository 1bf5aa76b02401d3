"""Shared memory without a name, and the locks that show which of its users are alive.

The memory is a memfd. It is not in /dev/shm, so that mount's size and mode do not matter, and it
ends with its last user however that user ends. Peers open it through /proc, which only the same
user may do.
"""

import contextlib
import ctypes
import fcntl
import mmap
import os
import secrets
import weakref
from typing import NamedTuple


class Address(NamedTuple):
    pid: int
    fd: int
    #: Random. Finding it behind that pid and fd proves that the memory is the same.
    name: str


class Segment:
    """Unmapped and closed when the last reference to it is dropped."""

    #: Once it is mapped.
    memory: mmap.mmap

    def __init__(self, fd: int, name: str) -> None:
        self.address = Address(os.getpid(), fd, name)
        self._fd = fd
        weakref.finalize(self, os.close, fd).atexit = False

    @classmethod
    def create(cls) -> "Segment":
        from .._native import memfd_create  # the extension may be missing

        name = f"accel-{secrets.token_hex(16)}"
        segment = cls(memfd_create(name), name)
        os.fchmod(segment._fd, 0o600)
        return segment

    @classmethod
    def open(cls, address: Address) -> "Segment":
        path = f"/proc/{int(address.pid)}/fd/{int(address.fd)}"
        # Before, because on another host this is some stranger's file; after, against a race.
        _check_name(path, address.name)
        segment = cls(os.open(path, os.O_RDWR), address.name)
        _check_name(f"/proc/self/fd/{segment._fd}", address.name)
        return segment

    def map(self, nbytes: int, rank: int) -> int:
        """Maps the memory, marks `rank` alive, and returns the address."""
        # Allocating now turns a shortage into an error here, not a SIGBUS at the first touch.
        os.posix_fallocate(self._fd, 0, nbytes)
        self.memory = mmap.mmap(self._fd, nbytes, flags=mmap.MAP_SHARED | mmap.MAP_POPULATE)
        # The kernel drops this lock when the process ends, and a forked child does not inherit it.
        fcntl.lockf(self._fd, fcntl.LOCK_EX | fcntl.LOCK_NB, 1, rank)
        return ctypes.addressof(ctypes.c_char.from_buffer(self.memory))

    def is_held_by(self, rank: int) -> bool:
        """Whether `rank`, which must be another process, still has the memory mapped."""
        with contextlib.suppress(BlockingIOError, PermissionError):
            fcntl.lockf(self._fd, fcntl.LOCK_SH | fcntl.LOCK_NB, 1, rank)
            fcntl.lockf(self._fd, fcntl.LOCK_UN, 1, rank)
            return False
        return True


def _check_name(path: str, name: str) -> None:
    if not os.readlink(path).startswith(f"/memfd:{name}"):
        raise FileNotFoundError(f"{path} is not the group's memory")
