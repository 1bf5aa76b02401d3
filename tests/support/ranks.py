"""Ranks on a chosen transport, for the `rank` fixture and for tests that must direct them.

Most tests are `pytest.mark.distributed`. Those that stop or kill a rank, or hold one back, or
compare several jobs, use `Ranks`: the plugin's own workers, driven a step at a time.
"""

import itertools
import os
import pickle
import signal
import sys
import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

import accel
from accel.testing import failures, modules, plugin, steps
from support import accelerators, patches

PATIENCE = 120
_LAUNCHERS = ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "MASTER_", "TORCHELASTIC_")
_meetings = itertools.count()


def on(*transports):
    """Each is "shm", "gloo", an accelerator, or None for whatever accel picks."""
    return pytest.mark.parametrize("transport", transports)


def given(**variables):
    """Environment variables for a distributed test's ranks."""
    return pytest.mark.parametrize("variables", [variables], ids=["set"])


def clean_environment():
    unwanted = ("ACCEL_", "SLURM_", "OMPI_COMM_", "PMI_", "PMIX_", *_LAUNCHERS)
    return {name: value for name, value in os.environ.items() if not name.startswith(unwanted)}


def variables_for(transport):
    if transport in accelerators.PLATFORMS:
        return accelerators.environment(transport)
    return {"ACCEL_CPU_TRANSPORT": transport} if transport else {}


def take_up(transport):
    """On a rank that has its group."""
    ctx = accel.init()
    torch.set_num_threads(1)
    if transport in accelerators.PLATFORMS:
        assert ctx.platform.name == accelerators.PLATFORMS[transport]
        torch.set_default_device(ctx.device)
        assert accel.explain(torch.zeros(1)).reducer == ctx.platform.dist_backend
    elif transport:
        assert accel.explain(torch.zeros(1)).reducer == transport
    if transport == "gloo" and ctx.rank % 2 == 0:
        # Ranks spin only where cores are plenty. Half of them always do, so both ways are tested.
        patches.spin_before_sleeping()


def gathered(value):
    """Every rank's `value`, by way of the launcher's store rather than of accel."""
    launch, meeting = accel.launch_info(), next(_meetings)
    store = dist.TCPStore("127.0.0.1", launch.master_port, timeout=timedelta(seconds=PATIENCE))
    store.set(f"tests/{meeting}/{launch.rank}", pickle.dumps(value))
    return [pickle.loads(store.get(f"tests/{meeting}/{r}")) for r in range(launch.world_size)]


def assert_ranks_agree(value):
    assert [theirs == value for theirs in gathered(value)] == [True] * dist.get_world_size()


def shared_port():
    return gathered(accel.find_available_port())[0]


class Ranks:
    """`size` workers, which by default have called `accel.init` and taken up `transport`.

    On an accelerator, tensors in a function's arguments are then moved to the device.
    """

    config = None

    def __init__(self, size, transport=None, *, env=None, init=True, timeout=60, hosts=None):
        self.size, self.transport = size, transport
        environment = clean_environment() | variables_for(transport) | (env or {})
        self._team = plugin.pool_of(self.config).new_team(size, environment)
        self.pids = [rank.pid for rank in self._team.ranks]
        try:
            self.run(_enter, sys.path, os.getcwd(), modules.sources_for(self.config))
            if hosts:
                self.run(_move_to_host, hosts)
            if init:
                self.run(_init, transport, timeout)
        except BaseException:
            self.close()
            raise

    def start(self, fn, *args, on=None):
        """Begins `fn(rank, *args)` on the ranks `on`, by default all."""
        for rank in self._select(on):
            self._team.start(_call, fn, (rank, *args), on=[rank])

    def outcomes(self, on=None):
        found = self._team.gather(on, seconds=PATIENCE)
        lost = [r for r in self._select(on) if r not in found or found[r].exit_code is not None]
        if lost:
            stacks = self._team.stacks(lost).items()
            entries = [(r, "hangs or died", failures.readable_stacks(dump)) for r, dump in stacks]
            entries += [(r, "raised", o.trace) for r, o in found.items() if o.trace]
            pytest.fail(failures.sections(entries))
        return [found[rank] for rank in self._select(on)]

    def run(self, fn, *args, on=None):
        """Each rank's result. Fails if any rank raised."""
        self.start(fn, *args, on=on)
        outcomes = dict(zip(self._select(on), self.outcomes(on), strict=True))
        raised = failures.sections((r, "raised", o.trace) for r, o in outcomes.items() if o.trace)
        assert not raised, raised
        return [outcome.value for outcome in outcomes.values()]

    def errors(self, fn, *args, on=None):
        """What each rank raised, or None."""
        self.start(fn, *args, on=on)
        return [outcome.error for outcome in self.outcomes(on)]

    def signal(self, rank, number):
        os.kill(self.pids[rank], number)

    def interrupt(self, rank):
        """Presses Ctrl-C on a busy rank, and returns the seconds until it was raised there."""
        pressed = time.monotonic()
        self.signal(rank, signal.SIGINT)
        (outcome,) = self.outcomes([rank])
        assert type(outcome.error) is KeyboardInterrupt, outcome.trace
        return outcome.ended - pressed

    def close(self):
        for rank in self._team.ranks:
            print(rank.stdout.read() + rank.stderr.read(), end="")
        self._team.close()

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.close()

    def _select(self, on):
        return range(self.size) if on is None else on


def _enter(rank, *surroundings):
    torch.set_num_threads(1)
    steps.enter(*surroundings)
    steps.choose_platform({})


def _move_to_host(rank, hosts):
    patches.move_to_host(hosts[rank])


def _init(rank, transport, timeout):
    accel.init(timeout=timeout)
    take_up(transport)


def _call(fn, args):
    device = torch.empty(0).device.type
    if device == "cpu":
        return fn(*args)
    return accelerators.moved(fn(*accelerators.moved(args, device)), "cpu")
