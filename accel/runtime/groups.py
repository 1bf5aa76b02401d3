"""Creates stateless groups, and destroys groups of any kind.

A stateless group is a ProcessGroup that exists outside torch.distributed's global state. Its
members need not belong to the same job, or have a default group at all.
"""

from collections.abc import Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import ProcessGroup

from ..base import c10d_internals, gloo_interfaces, network, settings
from ..base.host import fingerprint, network_namespace
from ..comm import communicator
from ..comm.members import Members
from ..comm.timeouts import DEFAULT_TIMEOUT, for_backend, parse_timeout
from ..diagnosis import watcher
from ..errors import AccelError
from ..platforms import registry
from ..platforms.platform import Platform
from ..tensors.arguments import check_whole_number
from . import backend_names, rendezvous, world


def stateless_group(
    host: str,
    port: int,
    rank: int,
    world_size: int,
    backend: str | None = None,
    *,
    timeout: float | timedelta = DEFAULT_TIMEOUT,
) -> ProcessGroup:
    """Creates a process group of any processes, independent of torch's default group.

    All `world_size` processes must call this. Rank 0 listens at `host:port`, and the others connect
    to it. `backend` defaults to the current platform's `select_backend()`. This function does not
    select a device.
    """
    if not isinstance(host, str) or not host:
        raise TypeError(f"host must be a name or an address, not {host!r}")
    if problem := network.host_problem(host):
        raise ValueError(f"host={host!r} {problem}")
    check_whole_number("port", port, 1, 65535)
    check_whole_number("world_size", world_size, 1)
    check_whole_number("rank", rank, 0, world_size - 1)
    limit = DEFAULT_TIMEOUT if timeout is DEFAULT_TIMEOUT else parse_timeout(timeout)
    name = None if backend is None else str(backend).lower()
    platform = registry.find_platform(
        lambda found: _offers_backend(found, name), f"backend {backend!r}"
    )
    name = name or platform.select_backend()

    address, members = rendezvous.Address(host, port, "host"), Members(rank, world_size, None)
    for_diagnosis = network.unique_name(), watcher.job_and_rank()
    offer = "name a platform", (*for_diagnosis, *_offer(platform, name))
    server = rendezvous.serve(host, port) if rank == 0 else None
    try:
        store, offers = rendezvous.join(
            address, members, limit, "accel/stateless", offer, serves=rank == 0
        )
        _check_peers(platform, [theirs[2:] for theirs in offers], members)
        variables = world.loopback_variables(platform) if network.is_loopback(host) else {}
        with network.confined(variables):
            group = _create(platform, name, store, members, limit)
        c10d_internals.name_group(group)
        comm = communicator.communicator_for(group)
        places = [theirs[1] for theirs in offers]
        watcher.watch_stateless(group, offers[0][0], f"{host}:{port}", places)
        if for_backend(name, limit) is not limit:
            comm.own_timeout = limit
        # On an accelerator, the reducers are created by the first collective instead, because only
        # its tensor shows which device the group is for.
        if platform.is_cpu():
            comm.reducers(torch.device("cpu"))
        comm.store_server = server
    finally:
        # An exception's traceback would keep `server` alive and its port in use, so a retry would
        # fail.
        del server
    return group


def destroy_group(group: ProcessGroup) -> None:
    """Finishes the group's pending calls, then destroys it and frees accel's resources for it.

    Does nothing if the group is already destroyed, or if this process is not a member of it. To
    destroy the default group, use `shutdown`.
    """
    if group is dist.GroupMember.NON_GROUP_MEMBER:  # type: ignore[comparison-overlap]
        return
    if group is None:
        raise TypeError("destroy_group needs a group; for the default group, use accel.shutdown()")
    comm = communicator.communicator_for(group)
    comm.close()
    c10d_internals.disassemble_group(group)
    comm.store_server = None
    if c10d_internals.is_in_world(group):
        dist.destroy_process_group(group)


def _offers_backend(platform: Platform, name: str | None) -> bool:
    """Returns whether a group with the backend `name`, or the default one, is for `platform`."""
    if not registry.is_used_unasked(platform) and platform.name != settings.forced_platform():
        return False
    # Asking an unusable platform for its backend might import the vendor's package.
    is_usable = registry.unusable_reason(platform.name) is None
    return name in (None, platform.dist_backend) or (
        is_usable and name == platform.select_backend()
    )


def _create(
    platform: Platform, name: str, store: dist.Store, members: Members, limit: timedelta
) -> ProcessGroup:
    """Creates the backends in `name`, and wraps them in a ProcessGroup unless one already is."""
    cpu, backends = registry.get_platform("cpu"), []
    for device_type, part in backend_names.pairs(name):
        own = store if device_type is None else dist.PrefixStore(f"{device_type}/", store)
        args = own, members.rank, members.size, for_backend(part, limit)
        if maker := next((each for each in (platform, cpu) if each.dist_backend == part), None):
            backend = maker.create_backend(*args)
        else:
            backend = c10d_internals.create_registered_backend(part, *args)
        if isinstance(backend, ProcessGroup) and device_type is None:
            return backend
        backends.append((backend, part, device_type or platform.device_type))
    return c10d_internals.assemble_group(store, backends)


def _offer(platform: Platform, backend: str) -> tuple[str | None, ...]:
    # Unlike gloo, a vendor's library chooses its network interface once per process. If `init` has
    # restricted it to loopback, it cannot reach another host for this group either.
    candidates = () if platform.is_cpu() else platform.loopback_environment
    pinned = filter(network.is_confining, candidates)
    problem = gloo_interfaces.problem() if backend_names.uses_gloo(backend) else None
    return platform.name, fingerprint(network_namespace()), " and ".join(pinned), problem


def _check_peers(platform: Platform, offers: Sequence[Any], members: Members) -> None:
    """Raises on all ranks if their platforms differ, or their library could not connect them."""
    names, networks, variables, problems = zip(*offers, strict=True)
    world.check_same_platform(list(names), members)
    members.raise_problems(problems)
    confined = [rank for rank, variable in enumerate(variables) if variable]
    if confined and len(set(networks)) > 1:
        raise AccelError(
            f"this group spans hosts, but accel.init() kept {platform.dist_backend} on loopback for"
            f" the single-host job of {members.name(confined)}: set {variables[confined[0]]} there"
            " to the interface between the hosts",
            confined,
        )
