"""The connections that gloo opens for accel's groups, which it gives no access to.

A connection that outlives its rank hides the rank's death. One does in a forked child, such as a
DataLoader's worker, and in effect across a link that has been cut.
"""

import contextlib
import os
import socket
import stat
from collections.abc import Iterator

from . import network

#: By descriptor, the inode: the number may since have been closed and given to another file.
_recorded: dict[int, int] = {}


@contextlib.contextmanager
def recorded() -> Iterator[list[int]]:
    """Yields a list that ends up with the connections made in the block. Forks will close them."""
    made: list[int] = []
    before = _open_sockets()
    yield made
    after = _open_sockets()
    for fd, inode in list(_recorded.items()):
        if after.get(fd) != inode:
            _recorded.pop(fd, None)
    for fd, inode in after.items():
        if before.get(fd) != inode and _peer_of(fd) is not None:
            _recorded[fd] = inode
            made.append(fd)


def expire_after(fds: list[int], seconds: float) -> None:
    """Fails those to other hosts once that host has been unreachable for so long.

    Its kernel answers the probes, so a rank that is merely late or stopped is not affected.
    """
    if not hasattr(socket, "TCP_USER_TIMEOUT"):
        return
    between_probes = min(60, max(1, int(seconds / 8)))
    for fd in fds:
        if network.is_loopback(_peer_of(fd) or network.LOOPBACK):
            continue
        with contextlib.suppress(OSError), _borrowed(fd) as connection:
            connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
            for option, value in (
                (socket.TCP_KEEPIDLE, between_probes),
                (socket.TCP_KEEPINTVL, between_probes),
                (socket.TCP_USER_TIMEOUT, min(2**31 - 1, round(1000 * max(1, seconds)))),
            ):
                connection.setsockopt(socket.IPPROTO_TCP, option, value)


def _open_sockets() -> dict[int, int]:
    found = {}
    with contextlib.suppress(OSError):
        for fd in map(int, os.listdir("/proc/self/fd")):
            with contextlib.suppress(OSError):
                status = os.fstat(fd)
                if stat.S_ISSOCK(status.st_mode):
                    found[fd] = status.st_ino
    return found


def _peer_of(fd: int) -> str | None:
    """The address at the other end, if this is a TCP connection."""
    with contextlib.suppress(OSError), _borrowed(fd) as connection:
        is_tcp = connection.type == socket.SOCK_STREAM and connection.family != socket.AF_UNIX
        return str(connection.getpeername()[0]) if is_tcp else None
    return None


@contextlib.contextmanager
def _borrowed(fd: int) -> Iterator[socket.socket]:
    # With a default timeout set, wrapping makes a socket non-blocking.
    was_blocking, connection = os.get_blocking(fd), socket.socket(fileno=fd)
    try:
        yield connection
    finally:
        os.set_blocking(connection.detach(), was_blocking)


def _let_go_in_child() -> None:
    """Replaces rather than closes them: gloo would close the numbers again."""
    for fd, inode in _recorded.items():
        with contextlib.suppress(OSError):
            if os.fstat(fd).st_ino == inode:
                with open(os.devnull, "rb") as nothing:
                    os.dup2(nothing.fileno(), fd, inheritable=False)
    _recorded.clear()


os.register_at_fork(after_in_child=_let_go_in_child)
