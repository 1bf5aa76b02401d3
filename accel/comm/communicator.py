"""Defines `Communicator`, accel's state for one process group, and finds the one for a group."""

import atexit
import contextlib
import functools
import os
import pkgutil
import sys
import threading
import weakref
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import ProcessGroup

from .. import forks
from ..base import c10d_internals
from ..errors import AccelError, CollectiveTimeoutError, PeerLostError, reworded
from ..launcher import launch_info
from ..platforms import registry
from ..platforms.platform import Platform
from . import order, timeouts, vote
from .call_queue import CallQueue
from .fast_path import FastPaths, extend, no_fast_path
from .faults import Fault, fault_error, fault_of
from .local import Local
from .members import Members
from .messages import Messages
from .prepared import PreparedCalls
from .recorder import Recorder
from .reducer import FastPath, FastPathInto, FastPathNorm, FastPathNumbers, Reducer
from .side_stream import SideStream
from .task import Plan, Task

_NO_FAST_PATHS = no_fast_path, None, None, None


class Communicator:
    """One process group's reducers, call order and failure state. Several threads use it.

    Collectives are serialised by the turn of `queue`, which `run` and `submit` take. Only the fast
    paths may run without it. Any thread may call `fail`.

    Get an instance from `communicator_for`. It holds only a weak reference to its group, and is
    closed when the group is destroyed or garbage collected.
    """

    def __init__(self, group: ProcessGroup | None) -> None:
        self.rank, self.size = (0, 1) if group is None else (group.rank(), group.size())
        #: Orders the group's calls. Every call on the general path holds its turn.
        self.queue = CallQueue(self, self.update_fast_path)
        self.recorder = Recorder()
        #: Whether the running call has reached a reducer. `general_path.py` resets and reads it.
        self.has_exchanged = False
        #: The current fast paths, which `Reducer` describes. They are disabled after a failure, and
        #: while a call, a callback or a message is pending, because they might overtake it.
        self.has_fast_paths = False
        self.fast_path: FastPath = no_fast_path
        self.fast_path_into: FastPathInto | None = None
        self.fast_path_norm: FastPathNorm | None = None
        self.fast_path_numbers: FastPathNumbers | None = None
        #: The prepared calls on a device. Use them only while `has_fast_paths`.
        self.prepared: PreparedCalls | None = None
        #: The device, other than the CPU, that the group has been used with.
        self.accelerator: torch.device | None = None
        #: Functions that `check_failure` runs. Each calls `fail` if work on a device has failed.
        self.polls: list[Callable[[], None]] = []
        #: Functions to call once, when the group is destroyed.
        self.on_destroy: list[Callable[[], None]] = []
        #: Functions that tell the other ranks of a fault and its culprits, without waiting.
        self.on_fault: list[Callable[[Fault, list[int]], None]] = []
        #: The CPU backend's link over gloo. It must last as long as the group's connections, even
        #: past `close`: gloo spins for ever on a message whose receive buffer has been freed.
        self.link: Any = None
        #: The rendezvous store of a stateless group, on the rank that serves it.
        self.store_server: dist.TCPStore | None = None
        #: The timeout of a stateless group whose backend was given another one.
        self.own_timeout: timedelta | None = None
        self._group = None if group is None else weakref.ref(group)
        self._by_device_type: dict[str, Sequence[Reducer]] = {}
        self._by_platform: dict[str, Sequence[Reducer]] = {}
        #: Once the communicator is closed, the message of the error that later calls raise.
        self._closed: str | None = None
        self._failure: AccelError | None = None
        self._side: SideStream | None = None
        self._fast_paths: FastPaths = _NO_FAST_PATHS
        self._paused: Any = tuple(functools.partial(self._resume, index) for index in range(4))
        mailbox = group and c10d_internals.cpu_backends_attribute(group, "mailbox")
        #: The group's sends and receives, if its backend is "accel".
        self.messages = Messages(self, mailbox) if mailbox else None

    @property
    def group(self) -> ProcessGroup | None:
        return None if self._group is None else self._group()

    def run(self, plan: Plan) -> Any:
        """Runs `plan` on this thread, after all the group's earlier calls. Returns its result."""
        with self.queue.turn(plan, can_vote=plan.device is None):
            self.join_side_stream()
            return plan.job()

    def submit(self, plan: Plan) -> Task:
        """Runs `plan`, a call on CPU data, in the background after the group's earlier calls."""
        group, job = self.group, plan.job
        if self._closed or self.size == 1:
            # With the turn held, `submit` runs the job immediately. There is no peer to wait for,
            # and a background thread that started after `close` would never be stopped.
            with self.queue.turn():
                return self.queue.submit(plan)
        # The job holds a reference to the group. Otherwise the user could drop the last one, which
        # would close this communicator before the job has run.
        return self.queue.submit(Plan(lambda: (job(), group)[0], *plan[1:]))

    def join_side_stream(self) -> None:
        """Makes the current stream wait for the group's asynchronous calls on a device."""
        if self._side is not None and self._side.last is not None:
            self._side.join(self._side.last)

    def side_stream(self, device: torch.device) -> SideStream:
        if self._side is None or self._side.device != device:
            self._side = SideStream(device, self.update_fast_path)
        return self._side

    def members(self) -> Members:
        group = self.group
        return Members(self.rank, self.size, None) if group is None else Members.of(group)

    def timeout(self) -> float:
        """Returns how many seconds a rank waits for another in a call on CPU data."""
        group = self.group
        backend = group and c10d_internals.any_backend_of(group, "cpu")
        return timeouts.timeout_seconds(backend, self.own_timeout)

    def has_lost_a_peer(self) -> bool:
        return isinstance(self._failure, PeerLostError | CollectiveTimeoutError)

    def needs_order(self) -> bool:
        """Returns whether the group's calls can still be paired with those of other ranks."""
        return self.size > 1 and not (self._closed or self._failure)

    def can_vote(self) -> bool:
        """Returns whether calls on CPU data use the built-in reducers, which notice a vote."""
        return registry.platform_for("cpu") is registry.get_platform("cpu")

    def cast(self, ballot: vote.Ballot) -> list[vote.Ballot]:
        return vote.cast(ballot, self.size, self.cpu_reducers())

    def fail(self, error: AccelError) -> None:
        """Makes every later call raise `error`, or an earlier one. Any thread may call this.

        If the error is a `fault_error`, this also tells the peers, so that they stop waiting for
        this rank, and blame the same culprits.
        """
        with order.lock:
            is_first, self._failure = self._failure is None, self._failure or error
            self.queue.wake()
        if is_first and (fault := fault_of(error)) is not None:
            for tell in list(self.on_fault):
                tell(fault, list(error.ranks))

    def break_off(self) -> None:
        """Fails the group on all ranks, because this rank left a call that its peers may be in."""
        if self.needs_order():
            if self.link is None and self.group is not None:
                # Before the group's first call, the link is the only way to reach the peers.
                pkgutil.resolve_name("accel.backends.cpu.gloo.link:Link.open_alone")(self.group)
            self.fail(fault_error(Fault.INTERRUPTED, [self.rank], self.members(), 0))

    def check_failure(self) -> None:
        """Raises a copy of the recorded error if the group has failed, on the host or a device."""
        for poll in self.polls:
            poll()
        if self._failure:
            raise reworded(self._failure, str(self._failure))

    def reducers(self, device: torch.device) -> Sequence[Reducer]:
        """Returns the reducers for `device`, best first. Raises if the group is unusable.

        The first call for a device type creates the reducers, so all ranks must make it together.
        """
        self.has_exchanged = True
        self.check_usable()
        found = self._by_device_type.get(device.type)
        if found is None:
            found = self._by_device_type[device.type] = self._set_up(device)
        return found

    def cpu_reducers(self) -> Sequence[Reducer]:
        """Returns the built-in CPU platform's reducers, even if a plugin handles CPU tensors.

        The first call creates the reducers, so all ranks must make it together.
        """
        self.has_exchanged = True
        self.check_usable()
        return [Local()] if self.group is None else self.reducers_of(registry.get_platform("cpu"))

    def reducers_of(self, platform: Platform) -> Sequence[Reducer]:
        """Returns the reducers of `platform`, so that another platform's can build on them.

        The first call creates the reducers, so all ranks must make it together.
        """
        if platform.name not in self._by_platform:
            assert self.group is not None
            self._by_platform[platform.name] = platform.reducers(self.group)
        return self._by_platform[platform.name]

    def check_usable(self) -> None:
        """Raises if the group has been destroyed, or has failed."""
        if self._closed:
            raise AccelError(self._closed)
        self.check_failure()

    def update_fast_path(self) -> None:
        """Enables the fast paths, unless anything is pending or the group has failed."""
        with order.lock:
            fast_paths = self._fast_paths
            if self._failure or not self.queue.is_idle() or (self._side and self._side.last):
                fast_paths = _NO_FAST_PATHS
            elif self.messages and self.messages.pending:
                fast_paths = self._paused
            self._use(fast_paths)

    def pause_fast_paths(self) -> None:
        """Disables the fast paths for a message. The next attempt to use one enables them again.

        That is cheaper than enabling them after every message.
        """
        self._use(self._paused)

    def _use(self, paths: FastPaths) -> None:
        self.fast_path, self.fast_path_into, self.fast_path_norm, self.fast_path_numbers = paths
        self.has_fast_paths = paths is not _NO_FAST_PATHS and paths is not self._paused

    def _resume(self, index: int, *arguments: Any) -> Any:
        self.update_fast_path()
        paths = self.fast_path, self.fast_path_into, self.fast_path_norm, self.fast_path_numbers
        path: Any = paths[index]
        return path(*arguments) if path and path is not self._paused[index] else None

    def _set_up(self, device: torch.device) -> Sequence[Reducer]:
        """Creates the reducers for `device` with that device current, and adds their fast paths."""
        if self.group is None:
            return [Local()]
        platform = registry.platform_for(device.type)
        select = getattr(getattr(torch, device.type, None), "device", None)
        with select(device.index) if select and device.type != "cpu" else contextlib.nullcontext():
            reducers = self.reducers_of(platform)
        if device.type != "cpu":
            self.accelerator = device
        if any(reducer.fast_path_preparer for reducer in reducers):
            self.prepared = PreparedCalls(self, device.type, reducers)
        self._fast_paths = extend(self._fast_paths, self, device.type, reducers)
        self.update_fast_path()
        return reducers

    def release(self) -> None:
        """Waits for asynchronous calls, then frees the reducers. A later call creates new ones."""
        self.queue.finish()
        self._free()
        self.queue.stop()

    def close(self) -> None:
        """Waits for asynchronous calls, then frees the reducers. Later calls raise an error."""
        try:
            self.queue.finish()
            if self.messages:
                self.messages.leave()
        finally:
            self.abort()

    def abort(self) -> None:
        """Closes the communicator without waiting, so unfinished asynchronous calls fail."""
        self._closed = self._closed or "this group was destroyed"
        self._free()
        with order.lock:
            self.queue.wake()
        if self.messages:
            self.messages.close()
        while self.on_destroy:
            self.on_destroy.pop()()
        self.queue.stop()

    def disown(self) -> None:
        """Closes the communicator in a forked child, without running the `on_destroy` functions.

        A child, such as a DataLoader worker, must not communicate as if it were its parent's rank.
        """
        self.renew_queue()
        self.messages = None
        self.on_fault.clear()
        self._closed = "this process was forked from a rank, and cannot use that rank's group"
        self.on_destroy.clear()
        self._free()

    def renew_queue(self) -> None:
        """Replaces the queue after a fork, as the threads that were using it are gone."""
        self.queue.is_inherited = True
        self.queue = CallQueue(self, self.update_fast_path)

    def _free(self) -> None:
        self._fast_paths, self.prepared = _NO_FAST_PATHS, None
        self.update_fast_path()
        self._by_device_type.clear()
        self.polls.clear()
        while self._by_platform:
            for reducer in self._by_platform.popitem()[1]:
                reducer.close()


#: Each group's communicator, by `id(group)`. A lookup in a weak dictionary would add a tenth to the
#: time of a small all_reduce.
communicators: dict[int, Communicator] = {}
_communicators_lock = threading.RLock()
#: The communicator of a single process that has no process group.
_ALONE = Communicator(None)


def communicator_for(group: ProcessGroup | None) -> Communicator:
    """Returns the group's communicator, creating it on first use. None means the default group."""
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
            if c10d_internals.is_in_world(group) and dist.group.WORLD is forks.inherited_world:
                comm.disown()
            c10d_internals.call_on_destroy(group, comm.close)
            weakref.finalize(group, _drop_communicator, id(group)).atexit = False
        return communicators[id(group)]


def _drop_communicator(key: int) -> None:
    comm = communicators.pop(key)
    comm.close()
    # An autograd graph may still refer to the communicator, and must not keep these sockets open.
    comm.link = comm.store_server = comm.messages = None
    comm.on_fault.clear()


def release_world() -> None:
    """Frees the reducers of torch's default group and its subgroups."""
    for comm in list(communicators.values()):
        group = comm.group
        if group is not None and c10d_internals.is_in_world(group):
            comm.release()


@atexit.register
def end_asynchronous_calls() -> None:
    """Finishes every group's asynchronous calls at exit, because peers may be waiting for them.

    If this rank is exiting with an uncaught exception, it aborts the calls instead, so that the
    peers learn of the failure now.
    """
    for comm in list(communicators.values()):
        is_failing = hasattr(sys, "last_value")
        if is_failing and (comm.queue.unfinished or (comm.messages and comm.messages.pending)):
            comm.abort()
        comm.queue.finish()
        if comm.messages and not is_failing:
            comm.messages.leave()
        comm.queue.stop()


def _disown_after_fork() -> None:
    global _communicators_lock
    _communicators_lock = threading.RLock()
    _ALONE.renew_queue()
    for comm in list(communicators.values()):
        comm.disown()


def _wake_queues() -> None:
    for comm in list(communicators.values()):
        comm.queue.wake()


order.listeners.append(_wake_queues)
os.register_at_fork(after_in_child=_disown_after_fork)
