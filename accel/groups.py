"""Groups outside torch's world, and the end of any group."""

import weakref
from datetime import timedelta

import torch.distributed as dist
from torch.distributed import ProcessGroup

from . import network, registry, rendezvous, routing, torch_internals
from .members import DEFAULT_TIMEOUT, check_whole_number, parse_timeout

# Kept apart from the group, which the user may hold on to after it is destroyed.
_servers: "weakref.WeakKeyDictionary[ProcessGroup, dist.TCPStore]" = weakref.WeakKeyDictionary()


def stateless_group(
    host: str,
    port: int,
    rank: int,
    world_size: int,
    backend: str | None = None,
    *,
    timeout: float | timedelta = DEFAULT_TIMEOUT,
) -> ProcessGroup:
    """Makes a group of any processes, without touching torch's default one.

    Rank 0 listens at `host:port`. `backend` is by default the current platform's.
    """
    if not isinstance(host, str) or not host:
        raise TypeError(f"host must be a name or an address, not {host!r}")
    check_whole_number("port", port, 1, 65535)
    check_whole_number("world_size", world_size, 1)
    check_whole_number("rank", rank, 0, world_size - 1)
    limit = parse_timeout(timeout)
    platform = registry.find_platform(
        lambda platform: backend is None or str(backend).lower() == platform.dist_backend,
        f"backend {backend!r}",
    )

    server = rendezvous.serve(host, port) if rank == 0 else None
    try:
        store = rendezvous.join(host, port, rank, world_size, limit, prefix="accel/stateless")
        with network.confined(platform.loopback_environment if network.is_loopback(host) else {}):
            inner = platform.create_backend(store, rank, world_size, limit)
        group = torch_internals.assemble_group(
            store, inner, platform.dist_backend, platform.device_type
        )
        routing.route_for(group).reducers(platform.device_type)
        if server is not None:
            _servers[group] = server
    finally:
        # A traceback would keep the port taken, and a retry would fail.
        del server
    return group


def destroy_group(group: ProcessGroup) -> None:
    """Frees a group and what accel holds for it, without waiting for other ranks.

    Destroying a group twice, or on a process that is not in it, does nothing.
    """
    if group is dist.GroupMember.NON_GROUP_MEMBER:  # type: ignore[comparison-overlap]
        return
    if group is None:
        raise TypeError("destroy_group needs a group; accel.shutdown() ends the world")
    routing.route_for(group).close()
    _servers.pop(group, None)
    if torch_internals.is_in_world(group):
        dist.destroy_process_group(group)
