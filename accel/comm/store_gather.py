"""Ranks swap small values through a store, where no backend can carry them yet."""

import contextlib
import json
import time
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch.distributed as dist

from ..base import host
from ..errors import CollectiveTimeoutError, PeerLostError
from .members import Members

_POLL_SECONDS = 0.02
_EXIT_WAIT_SECONDS = 10


def gather(
    store: dist.Store, topic: str, members: Members, value: object, seconds: float
) -> list[Any]:
    """Every rank's `value`, by way of JSON. `topic` completes "rank 1 did not ..." in errors."""
    # A store may outlive a group and see the same topic again. Groups split from one may share it.
    prefix = f"accel/{topic}/{host.fingerprint(str(members.global_ranks or members.size))}"
    turns = f"{prefix}/turns/{members.rank}"
    try:
        prefix += f"/{store.add(turns, 0)}"
        keys = [f"{prefix}/{rank}" for rank in range(members.size)]
        store.set(keys[members.rank], json.dumps(value))
        await_all(store, keys, members, seconds, topic)
        values = [json.loads(text) for text in store.multi_get(keys)]
        store.add(turns, 1)
    except dist.DistError as error:
        raise PeerLostError(
            f"the group's store closed before all ranks could {topic}: the process that served"
            " it, usually rank 0 of the job, has ended"
        ) from error

    # The first rank may be the store's server, and end as soon as it returns.
    with contextlib.suppress(dist.DistError):
        store.add(f"{prefix}/read", 1)
        if members.rank == 0:
            pauses = polls(members.size, time.monotonic() + _EXIT_WAIT_SECONDS)
            while store.add(f"{prefix}/read", 0) < members.size and next(pauses, False):
                pass
    return values


def await_all(
    store: dist.Store,
    keys: Sequence[str],
    members: Members,
    seconds: float,
    action: str,
    deadline: float | None = None,
) -> None:
    """Waits until each rank's key is set. torch's own waits ignore Ctrl-C and name nobody."""
    pauses = polls(members.size, deadline or time.monotonic() + seconds)
    unseen = list(range(members.size))

    def absent(ranks: Iterable[int]) -> list[int]:
        return [rank for rank in ranks if not store.check([keys[rank]])]

    try:
        while not store.check(list(keys)):
            # Ranks that came and then gave up waiting are not the cause.
            unseen = absent(unseen) or absent(range(members.size))
            if unseen and not next(pauses, False):
                raise CollectiveTimeoutError(
                    f"{members.name(unseen)} did not {action} within {seconds:g} s", unseen
                )
    except dist.DistError as error:
        raise PeerLostError(
            f"the rendezvous closed before {members.name(unseen)} could {action}", unseen
        ) from error
    except BaseException:
        # Withdraw, so that the others do not count on this rank, and it can try again.
        with contextlib.suppress(dist.DistError):
            store.delete_key(keys[members.rank])
        raise


def polls(size: int, deadline: float) -> Iterator[bool]:
    """Sleeps before each item, and ends at the deadline. One server answers all `size` ranks."""
    pause, longest = 0.001, _POLL_SECONDS * max(1, size / 16)
    while time.monotonic() < deadline:
        time.sleep(pause)
        pause = min(2 * pause, longest)
        yield True
