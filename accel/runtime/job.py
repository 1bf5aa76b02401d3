"""Starting and ending a process's part in a job."""

import atexit
import os
from dataclasses import dataclass
from datetime import timedelta

import torch
import torch.distributed as dist

from ..base import network, torch_internals
from ..comm import communicator, timeouts
from ..comm.timeouts import DEFAULT_TIMEOUT, parse_timeout
from ..launcher import launch_info, local_rank_in_adopted_world
from ..platforms.platform import Platform
from ..platforms.registry import current_platform
from . import world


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
    #: False if that is not known.
    one_host: bool
    #: The rendezvous store, on the rank that serves it.
    server: dist.TCPStore | None
    pid: int


_state: _State | None = None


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
            comm = communicator.communicator_for(None)
            comm.on_destroy.append(_forget)
            _apply_timeout(limit)
            _set_up_reducers(_state, comm)
        except BaseException:
            shutdown()
            raise
    else:
        _apply_timeout(limit)
    return _state.context


def shutdown() -> None:
    """Frees what accel holds for the world and its subgroups. Stateless groups are left alone.

    Destroys the world if `init` made it. Only unfinished asynchronous calls, and work on a device,
    may wait for other ranks then.
    """
    if _state is not None and _state.owns_world:
        dist.destroy_process_group()
    communicator.release_world()
    _forget()


def _forget() -> None:
    global _state
    _state = timeouts.job_timeout = None
    network.confine({})


def _apply_timeout(timeout: timedelta | None) -> None:
    if timeout is not None:
        timeouts.job_timeout = timeout
        torch_internals.set_world_timeout(timeout)


def _start(timeout: timedelta | None) -> _State:
    platform = current_platform()
    adopted = dist.is_initialized()
    server = None
    if adopted:
        local_rank = local_rank_in_adopted_world(dist.get_rank(), dist.get_world_size())
        chosen = _device_chosen_by_user(platform)
        device = _set_device(platform, local_rank if chosen is None else chosen)
        one_host = False
    else:
        launch = launch_info()
        local_rank, one_host = launch.local_rank, world.is_on_one_host(launch)
        device = _set_device(platform, local_rank)
        timeout = timeout or DEFAULT_TIMEOUT
        server = world.create(platform, launch, timeout)
    context = Context(dist.get_rank(), dist.get_world_size(), local_rank, device, platform)
    timeouts.job_timeout = timeout
    return _State(context, not adopted, one_host, server, os.getpid())


def _device_chosen_by_user(platform: Platform) -> int | None:
    bound = torch_internals.default_group().bound_device_id
    if bound is not None and bound.type == platform.device_type:
        return int(bound.index)
    module = None if platform.is_cpu() else getattr(torch, platform.device_type, None)
    if module is None or not getattr(module, "is_initialized", bool)():
        return None
    return module.current_device() or None  # device 0 is current without anyone choosing it


def _set_device(platform: Platform, local_rank: int) -> torch.device:
    """Ranks take the visible devices in turn. A scheduler may show each rank only its own."""
    count = 0 if platform.is_cpu() else platform.device_count()
    return platform.set_device(local_rank % count if count else local_rank)


def _set_up_reducers(state: _State, comm: communicator.Communicator) -> None:
    """Now, while all ranks are here: later, explain() works on one rank alone."""
    with comm.queue:
        comm.reducers(state.context.device)
        # Between hosts gloo may need settings that a job with no CPU data should not have to make.
        if state.one_host or _world_serves_cpu():
            comm.reducers(torch.device("cpu"))


def _world_serves_cpu() -> bool:
    return torch_internals.backend_of(torch_internals.default_group(), "cpu") is not None


@atexit.register
def _shut_down_at_exit() -> None:
    communicator.end_asynchronous_calls()
    if _state is None or _state.pid != os.getpid():
        return
    # Ending a vendor's communicator may wait for the other ranks. If this one is failing, they
    # will not come, and the launcher would never hear of it.
    _state.owns_world = _state.owns_world and _world_serves_cpu()
    shutdown()
