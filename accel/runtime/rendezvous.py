"""Lets ranks find each other through a TCP store. A timeout names the ranks that are missing."""

import socket
import time
from datetime import timedelta

import torch.distributed as dist

from ..base import network
from ..comm.members import Members
from ..comm.store_gather import await_all
from ..errors import AccelError, CollectiveTimeoutError

_POLL_SECONDS = 0.02


def serve(host: str, port: int, advice: str = "") -> dist.TCPStore:
    """Starts a store server, which runs until the result is dropped. Port 0 picks a free port.

    `advice` is appended to the error message if the port cannot be opened.
    """
    try:
        listener = network.listen(host, port)
    except OSError as error:
        cause = str(error.strerror).partition(" (while")[0]
        raise AccelError(f"cannot listen on port {port} of {host}: {cause}{advice}") from error
    port = listener.getsockname()[1]
    # Pass our own socket, because torch would listen on every interface even for a loopback host.
    return dist.TCPStore(
        host, port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach()
    )


def join(host: str, port: int, rank: int, size: int, timeout: timedelta, prefix: str) -> dist.Store:
    """Connects to the store at `host:port`, waits for all `size` ranks, and returns the store.

    The returned store puts `prefix` before every key.
    """
    where = f"{host}:{port}"
    deadline = time.monotonic() + timeout.total_seconds()
    while (store := _try_join(host, port, rank, size, timeout, prefix)) is None:
        if time.monotonic() > deadline:
            raise CollectiveTimeoutError(
                f"rank 0 did not open a new rendezvous at {where}"
                f" within {timeout.total_seconds():g} s",
                [0],
            )
        time.sleep(_POLL_SECONDS)

    keys = [_joined_key(peer) for peer in range(size)]
    members = Members(rank, size, None)
    await_all(store, keys, members, timeout.total_seconds(), f"join at {where}", deadline)
    return store


def _try_join(
    host: str, port: int, rank: int, size: int, timeout: timedelta, prefix: str
) -> dist.Store | None:
    """Makes one attempt to connect to the store and register this rank. Returns the store.

    Returns None if the caller should retry: the server is not up yet, or it still belongs to an
    earlier group on the same port, all of whose ranks have joined.
    """
    try:
        socket.create_connection((host, port), timeout=1).close()
        # Connect with a short timeout, because the server that just answered may be an earlier
        # group's, and about to close.
        client = dist.TCPStore(host, port, timeout=min(timeout, timedelta(seconds=5)))
        client.set_timeout(timeout)
        store = dist.PrefixStore(prefix, client)
        agreed_size = int(store.compare_set("size", "", str(size)))
        if store.check([_joined_key(peer) for peer in range(agreed_size)]):
            return None
        if agreed_size != size:
            raise AccelError(
                f"rank {rank} expects {size} ranks at {host}:{port}, but another expects"
                f" {agreed_size}"
            )
        if store.add(_joined_key(rank), 1) > 1:
            raise AccelError(f"two processes claim to be rank {rank} at {host}:{port}", [rank])
    except (OSError, dist.DistError):
        return None
    return store


def _joined_key(rank: int) -> str:
    return f"joined/{rank}"
