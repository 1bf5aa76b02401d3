"""Adds three things to gloo's TCP connections that gloo does not do itself.

 - A forked child drops its copies of the sockets. Otherwise they would stay open after the parent
   died, and peers would not notice the death.
 - Connections between hosts use TCP keep-alive, to distinguish an unreachable host from a rank
   that is only late.
 - Data that has been sent is given time to arrive before the sockets are closed.

gloo does not expose its sockets, so they are found by scanning this process's file descriptors.
"""

import atexit
import contextlib
import fcntl
import os
import socket
import struct
import sys
import termios
import time
import weakref
from collections.abc import Callable, Iterator
from typing import Any

from accel.base import network
from accel.comm import timeouts

_TIMEVAL_BYTES = 16
# These fields of Linux's `struct tcp_info`: the connection's state, the counts of unanswered
# retransmissions and of unanswered probes, and the milliseconds since data was last received and
# since an ACK was last received.
_TCP_INFO = struct.Struct("BxBB48x2I")
_ESTABLISHED = 1
# Linux's maximum for TCP_KEEPCNT, so that the kernel drops a connection as late as possible.
_MAX_PROBES = 127
# `drain` gives up after this long without progress.
_STALLED_SECONDS = 2.0

#: For each gloo backend, the file descriptors of its connections to other hosts.
_remote: "weakref.WeakKeyDictionary[Any, set[int]]" = weakref.WeakKeyDictionary()


def create_with_keepalive(create: Callable[[], Any]) -> Any:
    """Returns the gloo backend made by `create`, with TCP keep-alive on its remote connections.

    The backend's timeout sets the interval between probes.
    """
    before = _to_other_hosts()
    backend = create()
    _remote[backend] = _to_other_hosts() - before
    between_probes = min(10, max(1, int(timeouts.timeout_seconds(backend) / 8)))
    for fd in _remote[backend]:
        with contextlib.suppress(OSError), _borrowed(fd) as connection:
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, between_probes)
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPINTVL, between_probes)
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPCNT, _MAX_PROBES)
            connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    return backend


def is_cut_off(backend: Any, seconds: float) -> bool:
    """Returns whether a host that `backend` is connected to has been unreachable for `seconds`.

    A rank that is late or stopped does not count, because its host's kernel still answers probes.
    """
    for fd in _remote.get(backend, ()):
        with contextlib.suppress(OSError, struct.error):
            state, retransmissions, probes, *silences = _tcp_info(fd)
            awaits_reply = state == _ESTABLISHED and max(retransmissions, probes) > 1
            if awaits_reply and min(silences) > 1000 * seconds:
                return True
    return False


@atexit.register
def drain() -> None:
    """Waits until other hosts have acknowledged all data sent over gloo, or progress stalls.

    Call this before closing the sockets. If a closed socket receives anything, the kernel resets
    the connection and discards the data that it has not yet sent.
    """
    fds, least, since = _to_other_hosts(), sys.maxsize, time.monotonic()
    while (left := sum(map(_unsent_bytes, fds))) and time.monotonic() - since < _STALLED_SECONDS:
        if left < least:
            least, since = left, time.monotonic()
        time.sleep(0.002)


def _unsent_bytes(fd: int) -> int:
    with contextlib.suppress(OSError, struct.error):
        if _tcp_info(fd)[0] == _ESTABLISHED:
            return int.from_bytes(fcntl.ioctl(fd, termios.TIOCOUTQ, bytes(4)), sys.byteorder)
    return 0


def _tcp_info(fd: int) -> tuple[int, ...]:
    with _borrowed(fd) as connection:
        info = connection.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _TCP_INFO.size)
    return _TCP_INFO.unpack(info)


def _to_other_hosts() -> set[int]:
    return {fd for fd, peer in _connections() if not network.is_loopback(peer)}


def _connections() -> Iterator[tuple[int, str]]:
    """Yields (file descriptor, peer address) for each of gloo's TCP connections in this process.

    gloo's sockets are recognised by an unusual combination: they are non-blocking, yet have equal,
    non-zero send and receive timeouts. Yields nothing on a system without Linux's /proc.
    """
    for name in os.listdir("/proc/self/fd") if os.path.isdir("/proc/self/fd") else ():
        with contextlib.suppress(OSError):
            if os.get_blocking(fd := int(name)):
                continue
            with _borrowed(fd) as connection:
                one, other = (
                    connection.getsockopt(socket.SOL_SOCKET, option, _TIMEVAL_BYTES)
                    for option in (socket.SO_RCVTIMEO, socket.SO_SNDTIMEO)
                )
                if any(one) and one == other and connection.family != socket.AF_UNIX:
                    yield fd, connection.getpeername()[0]


@contextlib.contextmanager
def _borrowed(fd: int) -> Iterator[socket.socket]:
    """Wraps `fd` in a socket object for the duration of the block, without closing it after."""
    connection = socket.socket(fileno=fd)
    try:
        yield connection
    finally:
        connection.detach()


def _drop_connections_in_child() -> None:
    """Redirects a forked child's copies of gloo's sockets to /dev/null.

    Closing them would be unsafe: gloo would later close the same descriptor numbers again, and they
    might belong to other files by then.
    """
    for fd, _ in list(_connections()):
        with contextlib.suppress(OSError), open(os.devnull, "rb") as nothing:
            os.dup2(nothing.fileno(), fd, inheritable=False)


os.register_at_fork(after_in_child=_drop_connections_in_child)
