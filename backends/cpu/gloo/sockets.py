"""gloo's TCP connections, which it gives no access to, and three things that it leaves undone.

A forked child must let go of them, or it hides its parent's death. A host that has vanished must be
told from a rank that is late. And what has been sent must arrive before they are closed.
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

_TIMEVAL_BYTES = 16
# Of Linux's tcp_info: the state, unanswered retransmissions and probes, and the milliseconds since
# data and since an acknowledgement last came.
_TCP_INFO = struct.Struct("BxBB48x2I")
_ESTABLISHED = 1
_MOST_PROBES = 127
_STALLED_SECONDS = 2.0

#: By gloo backend, its connections to other hosts.
_remote: "weakref.WeakKeyDictionary[Any, set[int]]" = weakref.WeakKeyDictionary()


def watch_new(create: Callable[[], Any], timeout_of: Callable[[Any], float]) -> Any:
    """Makes a gloo backend, and has the kernel probe its connections to other hosts when idle."""
    before = _to_other_hosts()
    backend = create()
    _remote[backend] = _to_other_hosts() - before
    between_probes = min(10, max(1, int(timeout_of(backend) / 8)))
    for fd in _remote[backend]:
        with contextlib.suppress(OSError), _borrowed(fd) as connection:
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, between_probes)
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPINTVL, between_probes)
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPCNT, _MOST_PROBES)
            connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    return backend


def is_cut_off(backend: Any, seconds: float) -> bool:
    """Whether some host has not answered for so long. That of a late or stopped rank answers."""
    for fd in _remote.get(backend, ()):
        with contextlib.suppress(OSError, struct.error):
            state, retransmissions, probes, *silences = _tcp_info(fd)
            is_asked = state == _ESTABLISHED and max(retransmissions, probes) > 1
            if is_asked and min(silences) > 1000 * seconds:
                return True
    return False


@atexit.register
def drain() -> None:
    """Waits while sent data is still leaving. After a close, any message from the peer drops it."""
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
    """Each one's descriptor, and the address at its other end. None without Linux's /proc.

    They are known by an oddity: they never block, and yet have a timeout, the same each way.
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
    connection = socket.socket(fileno=fd)
    try:
        yield connection
    finally:
        connection.detach()


def _let_go_in_child() -> None:
    """Replaces rather than closes them: gloo would close the numbers again."""
    for fd, _ in list(_connections()):
        with contextlib.suppress(OSError), open(os.devnull, "rb") as nothing:
            os.dup2(nothing.fileno(), fd, inheritable=False)


os.register_at_fork(after_in_child=_let_go_in_child)
