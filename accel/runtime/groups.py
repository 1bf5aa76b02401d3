"""Groups outside torch's world, and the end of any group."""

from datetime import timedelta

import torch
import torch.distributed as dist
from torch.distributed import ProcessGroup

from ..base import network, torch_internals
from ..base.host import fingerprint, network_namespace
from ..comm import communicator, store_gather
from ..comm.members import Members
from ..comm.timeouts import DEFAULT_TIMEOUT, parse_timeout
from ..errors import AccelError
from ..platforms import registry
from ..platforms.platform import Platform
from ..tensors.arguments import check_whole_number
from . import rendezvous, world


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
    name = None if backend is None else str(backend).lower()
    platform = registry.find_platform(
        lambda found: name in (None, found.dist_backend) or name == found.select_backend(),
        f"backend {backend!r}",
    )

    server = rendezvous.serve(host, port) if rank == 0 else None
    try:
        store = rendezvous.join(host, port, rank, world_size, limit, prefix="accel/stateless")
        _check_peers(platform, store, Members(rank, world_size, None), limit)
        variables = world.loopback_variables(platform) if network.is_loopback(host) else {}
        with network.confined(variables):
            group = _create(platform, name, store, Members(rank, world_size, None), limit)
        torch_internals.name_group(group)
        comm = communicator.communicator_for(group)
        # An accelerator's reducers wait for the first call, which shows the device that is meant.
        if platform.is_cpu():
            comm.reducers(torch.device("cpu"))
        comm.store_server = server
    finally:
        # A traceback would keep the port taken, and a retry would fail.
        del server
    return group


def destroy_group(group: ProcessGroup) -> None:
    """Frees a group and what accel holds for it, as `shutdown` does the world.

    Destroying a group twice, or on a process that is not in it, does nothing.
    """
    if group is dist.GroupMember.NON_GROUP_MEMBER:  # type: ignore[comparison-overlap]
        return
    if group is None:
        raise TypeError("destroy_group needs a group; accel.shutdown() ends the world")
    comm = communicator.communicator_for(group)
    comm.close()
    torch_internals.disassemble_group(group)
    comm.store_server = None
    if torch_internals.is_in_world(group):
        dist.destroy_process_group(group)


def _create(
    platform: Platform, name: str | None, store: dist.Store, members: Members, limit: timedelta
) -> ProcessGroup:
    name, place = name or platform.select_backend(), (store, members.rank, members.size, limit)
    if name == platform.dist_backend:
        backend = platform.create_backend(*place)
    else:
        backend = torch_internals.create_registered_backend(name, *place)
    if isinstance(backend, ProcessGroup):
        return backend
    return torch_internals.assemble_group(store, backend, name, platform.device_type)


def _check_peers(platform: Platform, store: dist.Store, members: Members, limit: timedelta) -> None:
    # Unlike gloo, a vendor's library chooses its interface once for the whole process.
    pinned = (
        [] if platform.is_cpu() else filter(network.is_confining, platform.loopback_environment)
    )
    offer = platform.name, fingerprint(network_namespace()), " and ".join(pinned)
    offers = store_gather.gather(store, "name a platform", members, offer, limit.total_seconds())
    names, networks, variables = zip(*offers, strict=True)
    world.check_same_platform(list(names), members)
    confined = [rank for rank, variable in enumerate(variables) if variable]
    if confined and len(set(networks)) > 1:
        raise AccelError(
            f"this group spans hosts, but accel.init() kept {platform.dist_backend} on loopback for"
            f" the single-host job of {members.name(confined)}: set {variables[confined[0]]} there"
            " to the interface between the hosts",
            confined,
        )
