"""Ranks find each other through a TCP store, with a deadline, and name those that are missing."""

import socket
import time
from datetime import timedelta

import torch.distributed as dist

from ..base import network
from ..comm.members import Members
from ..comm.store_gather import await_all
from ..errors import AccelError, CollectiveTimeoutError

_POLL_SECONDS = 0.02


def serve(host: str, port: int) -> dist.TCPStore:
    """Serves a store until the result is dropped. Port 0 picks a free one."""
    try:
        listener = network.listen(host, port)
    except OSError as error:
        cause = str(error.strerror).partition(" (while")[0]
        raise AccelError(f"cannot listen on port {port} of {host}: {cause}") from error
    port = listener.getsockname()[1]
    # Left to itself, torch would listen on every interface.
    return dist.TCPStore(
        host, port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach()
    )


def join(host: str, port: int, rank: int, size: int, timeout: timedelta, prefix: str) -> dist.Store:
    """Returns the store at `host:port` once all ranks have reached it."""
    where = f"{host}:{port}"
    deadline = time.monotonic() + timeout.total_seconds()
    while (store := _enter(host, port, rank, size, timeout, prefix)) is None:
        if time.monotonic() > deadline:
            raise CollectiveTimeoutError(
                f"rank 0 did not open a new rendezvous at {where}"
                f" within {timeout.total_seconds():g} s",
                [0],
            )
        time.sleep(_POLL_SECONDS)

    keys = [_joined(peer) for peer in range(size)]
    members = Members(rank, size, None)
    await_all(store, keys, members, timeout.total_seconds(), f"join at {where}", deadline)
    return store


def _enter(
    host: str, port: int, rank: int, size: int, timeout: timedelta, prefix: str
) -> dist.Store | None:
    """Announces this rank. None if the store is not up yet, or is still an earlier group's."""
    try:
        socket.create_connection((host, port), timeout=1).close()
        # A short limit while connecting: the store that just answered may be about to close.
        client = dist.TCPStore(host, port, timeout=min(timeout, timedelta(seconds=5)))
        client.set_timeout(timeout)
        store = dist.PrefixStore(prefix, client)
        agreed_size = int(store.compare_set("size", "", str(size)))
        if store.check([_joined(peer) for peer in range(agreed_size)]):
            return None
        if agreed_size != size:
            raise AccelError(
                f"rank {rank} expects {size} ranks at {host}:{port}, but another expects"
                f" {agreed_size}"
            )
        if store.add(_joined(rank), 1) > 1:
            raise AccelError(f"two processes claim to be rank {rank} at {host}:{port}", [rank])
    except (OSError, dist.DistError):
        return None
    return store


def _joined(rank: int) -> str:
    return f"joined/{rank}"
