"""Starting and ending a process's part in a job."""

import atexit
import itertools
import os
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from . import network, rendezvous, routing, torch_internals
from .errors import AccelError
from .launcher import LaunchInfo, announced_local_rank, launch_info
from .members import DEFAULT_TIMEOUT, parse_timeout
from .platform import Platform
from .registry import current_platform


@dataclass(frozen=True)
class Context:
    """This process's place in the job."""

    rank: int
    world_size: int
    local_rank: int
    device: torch.device
    platform: Platform


@dataclass
class _State:
    context: Context
    owns_world: bool
    #: The rendezvous store, on the rank that serves it.
    server: dist.TCPStore | None
    timeout: timedelta | None
    pid: int


_state: _State | None = None
# A launcher's store outlives a shutdown, so each new world needs keys of its own.
_generations = itertools.count()


def init(timeout: float | timedelta | None = None) -> Context:
    """Joins the job that the launcher describes, or a job of one if there is none.

    Picks the device, and makes torch's default process group or adopts the one that exists.
    `timeout` is how long a rank waits for another: by default 600 seconds, or an adopted group's
    own. A second call returns the same context.
    """
    global _state
    limit = None if timeout is None else parse_timeout(timeout)
    if _state is None:
        _state = _start(limit)
        try:
            route = routing.route_for(None)
            route.on_destroy.append(_forget)
            _apply_timeout(_state, limit)
            # Now, while all ranks are here: later, explain() works on one rank alone.
            with route.lock:
                route.reducers(_state.context.device.type)
        except BaseException:
            shutdown()
            raise
    else:
        _apply_timeout(_state, limit)
    return _state.context


def shutdown() -> None:
    """Frees what accel holds for the world and its subgroups, without waiting for other ranks.

    Destroys the world if `init` made it. Stateless groups are left alone.
    """
    if _state is not None and _state.owns_world:
        dist.destroy_process_group()
    routing.release_world()
    _forget()


def timeout_seconds(backend: Any) -> float:
    """How long a rank waits on `backend`'s group: its own timeout, or init's if it set none."""
    timeout = torch_internals.timeout_of(backend)
    if timeout == dist.default_pg_timeout and _state is not None and _state.timeout is not None:
        timeout = _state.timeout
    return timeout.total_seconds()


def _forget() -> None:
    global _state
    _state = None
    network.confine({})


def _apply_timeout(state: _State, timeout: timedelta | None) -> None:
    if timeout is not None:
        state.timeout = timeout
        torch_internals.set_world_timeout(timeout)


def _start(timeout: timedelta | None) -> _State:
    platform = current_platform()
    adopted = dist.is_initialized()
    server = None
    if adopted:
        # Its ranks may have come from arguments, with only some of a launcher's variables set.
        local_rank = announced_local_rank(default=dist.get_rank())
        device = platform.set_device(local_rank)
    else:
        launch = launch_info()
        local_rank = launch.local_rank
        device = platform.set_device(local_rank)
        timeout = timeout or DEFAULT_TIMEOUT
        server = _create_world(platform, launch, timeout)
    context = Context(dist.get_rank(), dist.get_world_size(), local_rank, device, platform)
    return _State(context, not adopted, server, timeout, os.getpid())


def _create_world(
    platform: Platform, launch: LaunchInfo, timeout: timedelta
) -> dist.TCPStore | None:
    rank, size = launch.rank, launch.world_size
    one_host = launch.local_world_size == size
    server = None
    store: dist.Store
    if size == 1:
        one_host, store = True, dist.HashStore()
    else:
        host, port = _master(launch)
        if launch.local_world_size is None:
            one_host = network.is_loopback(host)
        if not launch.serves_store:
            host = network.LOOPBACK if one_host else host
            server = rendezvous.serve(host, port) if rank == 0 else None
        prefix = f"accel/{launch.attempt}/{next(_generations) if launch.serves_store else 0}"
        store = rendezvous.join(host, port, rank, size, timeout, prefix)

    variables = platform.loopback_environment if one_host else {}
    with network.confined(variables):
        dist.init_process_group(
            platform.dist_backend, store=store, rank=rank, world_size=size, timeout=timeout
        )
    network.confine(variables)
    return server


def _master(launch: LaunchInfo) -> tuple[str, int]:
    if launch.master_addr is None or launch.master_port is None:
        missing = "MASTER_ADDR" if launch.master_addr is None else "MASTER_PORT"
        raise AccelError(f"WORLD_SIZE={launch.world_size} is set but {missing} is not")
    if not 0 < launch.master_port < 65536:
        raise AccelError(f"MASTER_PORT={launch.master_port} must be from 1 to 65535")
    return launch.master_addr, launch.master_port


@atexit.register
def _shut_down_at_exit() -> None:
    if _state is not None and _state.pid == os.getpid():
        shutdown()
