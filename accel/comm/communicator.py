"""Each group's reducers: finding them, choosing among them, and closing them."""

import atexit
import contextlib
import os
import sys
import threading
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import ProcessGroup

from .. import forks
from ..base import torch_internals
from ..errors import AccelError
from ..launcher import launch_info
from ..platforms import registry
from ..platforms.platform import Platform
from .call_queue import CallQueue, Job, Task
from .fast_path import FastPaths, extend, no_fast_path
from .faults import Fault, fault_error
from .members import Members
from .reducer import METHODS, Call, FastPath, FastPathInto, FastPathNorm, Reducer
from .side_stream import SideStream


class _Local(Reducer):
    """For a single process with no group."""

    name = "local"
    collectives = METHODS

    def concerns(self, call: Call) -> bool:
        return True

    def all_reduce(self, call: Call, source: torch.Tensor, out: torch.Tensor) -> None:
        if out is not source:
            with torch.inference_mode():
                out.copy_(source)

    reduce_scatter = all_gather = broadcast = all_reduce


class Communicator:
    """What accel keeps for one group. It lives no longer than the group."""

    # Not a global: a group may be dropped after Python has cleared those.
    _NO_FAST_PATHS = no_fast_path, None, None

    def __init__(self, group: ProcessGroup | None) -> None:
        self.rank, self.size = (0, 1) if group is None else (group.rank(), group.size())
        #: Taken for all but the fast_path.
        self.queue = CallQueue(self._update_fast_path, self._note_interrupt)
        #: Off while it would overtake an asynchronous call, and after a failure.
        self.fast_path: FastPath = no_fast_path
        self.fast_path_into: FastPathInto | None = None
        self.fast_path_norm: FastPathNorm | None = None
        #: The device, other than the CPU, that the group has been used with.
        self.accelerator: torch.device | None = None
        #: Each calls `fail` if work that was queued on a device has failed.
        self.polls: list[Callable[[], None]] = []
        #: Called once, when the group is destroyed.
        self.on_destroy: list[Callable[[], None]] = []
        #: The CPU backend's link over gloo. It must last as long as the group's connections, even
        #: past `close`: gloo spins for ever on a message whose receive buffer has been freed.
        self.link: Any = None
        #: The rendezvous store of a stateless group, on the rank that serves it.
        self.store_server: dist.TCPStore | None = None
        self._group = None if group is None else weakref.ref(group)
        self._by_device_type: dict[str, Sequence[Reducer]] = {}
        self._by_platform: dict[str, Sequence[Reducer]] = {}
        self._closed: str | None = None
        self._failure: AccelError | None = None
        self._side: SideStream | None = None
        self._fast_paths: FastPaths = self._NO_FAST_PATHS
        self._fast_path_lock = threading.RLock()

    @property
    def group(self) -> ProcessGroup | None:
        return None if self._group is None else self._group()

    def run(self, job: Job) -> Any:
        """Runs a call now, after all that came before it."""
        with self.queue:
            if self._side is not None and self._side.last is not None:
                self._side.join(self._side.last)
            return job()

    def submit(self, job: Job) -> Task:
        """Runs a call on CPU data in the background, after all that came before it."""
        group = self.group
        if self._closed or self.size == 1:
            with self.queue:  # there is nobody to wait for, and no thread should be left behind
                return self.queue.submit(job)
        # The group is what keeps this route open, and the user may drop it.
        return self.queue.submit(lambda: (job(), group)[0])

    def side_stream(self, device: torch.device) -> SideStream:
        if self._side is None or self._side.device != device:
            self._side = SideStream(device, self._update_fast_path)
        return self._side

    def fail(self, error: AccelError) -> bool:
        """From any thread: makes every later call raise `error`. False if one already does."""
        is_first = self._failure is None
        self._failure = self._failure or error
        self._update_fast_path()
        return is_first

    def check_failure(self) -> None:
        for poll in self.polls:
            poll()
        if self._failure:
            raise type(self._failure)(str(self._failure), self._failure.ranks)

    def reducers(self, device: torch.device) -> Sequence[Reducer]:
        """The first call for a device type is collective."""
        self._check_usable()
        found = self._by_device_type.get(device.type)
        if found is None:
            found = self._by_device_type[device.type] = self._set_up(device)
        return found

    def cpu_reducers(self) -> Sequence[Reducer]:
        """The CPU platform's, even if a plugin takes CPU tensors. The first call is collective."""
        self._check_usable()
        return [_Local()] if self.group is None else self.reducers_of(registry.get_platform("cpu"))

    def reducers_of(self, platform: Platform) -> Sequence[Reducer]:
        """For one platform's reducers to build on another's. The first call is collective."""
        if platform.name not in self._by_platform:
            assert self.group is not None
            self._by_platform[platform.name] = platform.reducers(self.group)
        return self._by_platform[platform.name]

    def _check_usable(self) -> None:
        if self._closed:
            raise AccelError(self._closed)
        self.check_failure()

    def _update_fast_path(self) -> None:
        with self._fast_path_lock:
            is_clear = self.queue.is_idle() and not (self._side and self._side.last)
            is_open = is_clear and not self._failure
            fast_paths = self._fast_paths if is_open else self._NO_FAST_PATHS
            self.fast_path, self.fast_path_into, self.fast_path_norm = fast_paths

    def _note_interrupt(self) -> None:
        members = Members(self.rank, self.size, None)
        self.fail(fault_error(Fault.INTERRUPTED, [self.rank], members, 0))

    def _set_up(self, device: torch.device) -> Sequence[Reducer]:
        if self.group is None:
            return [_Local()]
        platform = registry.platform_for(device.type)
        select = getattr(getattr(torch, device.type, None), "device", None)
        with select(device.index) if select and device.type != "cpu" else contextlib.nullcontext():
            reducers = self.reducers_of(platform)
        if device.type != "cpu":
            self.accelerator = device
        self._fast_paths = extend(self._fast_paths, self, device.type, reducers)
        self._update_fast_path()
        return reducers

    def release(self) -> None:
        """Frees the reducers, after the asynchronous calls. A later call sets new ones up."""
        self.queue.finish()
        self._free()
        self.queue.stop()

    def close(self) -> None:
        try:
            self.queue.finish()
        finally:
            self.abort()

    def abort(self) -> None:
        """As `close`, but asynchronous calls that are under way fail."""
        self._closed = self._closed or "this group was destroyed"
        self._free()
        while self.on_destroy:
            self.on_destroy.pop()()
        self.queue.stop()

    def disown(self) -> None:
        """A forked child, such as a DataLoader's worker, must not pass for its parent's rank."""
        self.renew_locks()
        self._closed = "this process was forked from a rank, and cannot use that rank's group"
        self.on_destroy.clear()
        self._free()

    def renew_locks(self) -> None:
        """After a fork: the threads that held them are gone."""
        self._fast_path_lock = threading.RLock()
        self.queue = CallQueue(self._update_fast_path, self._note_interrupt)

    def _free(self) -> None:
        self._fast_paths = self._NO_FAST_PATHS
        self._update_fast_path()
        self._by_device_type.clear()
        self.polls.clear()
        while self._by_platform:
            for reducer in self._by_platform.popitem()[1]:
                reducer.close()


#: By id of the group. A weak dictionary would cost a tenth of a small all_reduce.
communicators: dict[int, Communicator] = {}
_communicators_lock = threading.RLock()
_ALONE = Communicator(None)


def communicator_for(group: ProcessGroup | None) -> Communicator:
    if group is None:
        group = dist.GroupMember.WORLD
    if group is None:
        announced = launch_info().world_size
        if announced > 1:
            raise AccelError(
                f"the launcher started {announced} ranks but there is no process group:"
                " call accel.init() first"
            )
        return _ALONE
    return communicators.get(id(group)) or _add_communicator(group)


def _add_communicator(group: ProcessGroup) -> Communicator:
    if not isinstance(group, ProcessGroup):
        if group is dist.GroupMember.NON_GROUP_MEMBER:
            raise ValueError("this process is not a member of the group")
        hint = "; pass its get_group()" if hasattr(group, "get_group") else ""
        raise TypeError(f"group must be a ProcessGroup, not {type(group).__name__}{hint}")
    with _communicators_lock:
        if id(group) not in communicators:
            comm = communicators[id(group)] = Communicator(group)
            if torch_internals.is_in_world(group) and dist.group.WORLD is forks.inherited_world:
                comm.disown()
            torch_internals.call_on_destroy(group, comm.close)
            weakref.finalize(group, _drop_communicator, id(group)).atexit = False
        return communicators[id(group)]


def _drop_communicator(key: int) -> None:
    comm = communicators.pop(key)
    comm.close()
    # An autograd graph may still refer to the communicator, and must not keep these sockets open.
    comm.link = comm.store_server = None


def release_world() -> None:
    """Frees the reducers of torch's world and its subgroups."""
    for comm in list(communicators.values()):
        group = comm.group
        if group is not None and torch_internals.is_in_world(group):
            comm.release()


@atexit.register
def end_asynchronous_calls() -> None:
    """At exit. Peers may count on them, unless this rank is failing, which they should hear now."""
    for comm in list(communicators.values()):
        if hasattr(sys, "last_value") and not comm.queue.is_idle():
            comm.abort()
        comm.queue.finish()
        comm.queue.stop()


def _disown_after_fork() -> None:
    global _communicators_lock
    _communicators_lock = threading.RLock()
    _ALONE.renew_locks()
    for comm in list(communicators.values()):
        comm.disown()


os.register_at_fork(after_in_child=_disown_after_fork)
