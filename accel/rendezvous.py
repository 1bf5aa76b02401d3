"""Ranks find each other through a TCP store, with a deadline, and name those that are missing."""

import contextlib
import functools
import socket
import time
from datetime import timedelta

import torch.distributed as dist

from . import network
from .errors import AccelError, CollectiveTimeoutError, PeerLostError
from .members import name_ranks

_POLL_SECONDS = 0.02


def serve(host: str, port: int) -> dist.TCPStore:
    """Serves a store until the result is dropped. Port 0 picks a free one."""
    try:
        listener = network.listen(host, port)
    except OSError as error:
        raise AccelError(f"cannot listen on port {port} of {host}: {error.strerror}") from error
    port = listener.getsockname()[1]
    # Left to itself, torch would listen on every interface.
    start = functools.partial(
        dist.TCPStore,
        host,
        port,
        is_master=True,
        wait_for_workers=False,
        master_listen_fd=listener.detach(),
    )
    try:
        return start()
    except NotImplementedError:  # in torch 2.6, only the older server takes a socket
        return start(use_libuv=False)


def join(host: str, port: int, rank: int, size: int, timeout: timedelta, prefix: str) -> dist.Store:
    """Returns the store at `host:port` once all ranks have reached it.

    torch's own waits ignore Ctrl-C and name nobody, so this polls.
    """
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

    missing = unseen = list(range(size))
    try:
        while missing := _not_joined(store, size):
            # Ranks that came and then gave up waiting are not the cause.
            unseen = [peer for peer in unseen if peer in missing] or missing
            if time.monotonic() > deadline:
                raise CollectiveTimeoutError(
                    f"{name_ranks(unseen)} did not join at {where}"
                    f" within {timeout.total_seconds():g} s",
                    unseen,
                )
            time.sleep(_POLL_SECONDS)
    except dist.DistError as error:
        raise PeerLostError(
            f"the rendezvous at {where} closed before {name_ranks(unseen)} joined", unseen
        ) from error
    finally:
        if missing:
            # Withdraw, so that the others do not count on this rank, and it can try again.
            with contextlib.suppress(dist.DistError):
                store.delete_key(_joined(rank))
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


def _not_joined(store: dist.Store, size: int) -> list[int]:
    if store.check([_joined(peer) for peer in range(size)]):
        return []
    return [peer for peer in range(size) if not store.check([_joined(peer)])]


def _joined(rank: int) -> str:
    return f"joined/{rank}"
