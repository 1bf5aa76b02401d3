"""Steps and checks for tests that kill, stop or interrupt a rank.

A function whose first parameter is `rank` runs on a rank, through `Ranks.run` or `Ranks.start`. One
that takes `ranks`, a `support.ranks.Ranks`, runs in pytest's process.
"""

import os
import signal
import time

import pytest
import torch
import torch.distributed as dist

import accel

#: The timeout of collectives after `shorten_timeout`, in seconds.
TIMEOUT = 2
#: Element counts: one that is sent in a single exchange, and one that takes many chunks.
SMALL, LARGE = 10, 4_000_000
#: State that a rank keeps between steps. `reduce_once` uses the group stored under "group".
kept = {}


def reduce_once(rank, numel=SMALL):
    """All-reduces ones in `kept["group"]`, or else in the world group, and returns the sum."""
    return accel.all_reduce_(torch.ones(numel), group=kept.get("group"))[0].item()


def reduce_for_ever(rank, numel):
    """All-reduces in a loop until a call raises, so that a fault hits a running collective."""
    tensor = torch.zeros(numel)
    while True:
        accel.all_reduce_(tensor)


def start_reducing(ranks, numel):
    """Starts `reduce_for_ever` on all ranks, and returns once they have had time to enter it."""
    ranks.run(reduce_once, numel)  # a rank's first call is slow on a busy machine
    ranks.start(reduce_for_ever, numel)
    time.sleep(0.3)


def shorten_timeout(rank):
    """Sets the timeout of this rank's collectives to TIMEOUT."""
    accel.init(timeout=TIMEOUT)


def assert_blamed(ranks, on, kind, culprit):
    """Waits for the running step on the ranks `on`, and asserts that it raised `kind`.

    The error must name the rank `culprit` and no other. The next collective must raise the same,
    since a failed group stays failed. Returns when the step ended on each rank, by
    `time.monotonic`.
    """
    outcomes = ranks.outcomes(on)
    for error in [outcome.error for outcome in outcomes] + ranks.errors(reduce_once, on=on):
        assert type(error) is kind, error
        assert error.ranks == (culprit,), error
        assert f"rank {culprit} " in str(error)
    return [outcome.ended for outcome in outcomes]


def all_but(culprit, size=4):
    """Returns the ranks of a world of `size`, except `culprit`."""
    return [rank for rank in range(size) if rank != culprit]


def shut_down(rank):
    accel.shutdown()


class Samples(torch.utils.data.Dataset):
    """A dataset whose samples are (index, the worker's pid), and block from the seventh on.

    A DataLoader worker that is blocked cannot notice its parent's death, so it outlives its rank.
    Loading a sample also checks that a collective raises in a forked process.
    """

    def __len__(self):
        return 100

    def __getitem__(self, index):
        time.sleep(600 * (index >= 6))
        with pytest.raises(accel.AccelError, match="forked"):
            dist.all_reduce(torch.ones(1))
        return index, os.getpid()


# Keeps the DataLoader iterators, and so their workers, alive after the step has returned.
_loaders = []


def train_with_workers(rank):
    """All-reduces batches from forked DataLoader workers. Returns the pids of those left alive."""
    options = {"batch_size": 1, "num_workers": 2, "multiprocessing_context": "fork"}
    size, workers = dist.get_world_size(), set()
    # This loader's workers exit when the loop ends, which must not disturb the group.
    for x in torch.utils.data.DataLoader(range(4), **options):
        dist.all_reduce(y := x.repeat(100_000), async_op=True).wait()
        assert y.unique() == size * x
    _loaders.append(iter(torch.utils.data.DataLoader(Samples(), **options)))
    for index in range(6):
        x, pid = next(_loaders[-1])
        dist.all_reduce(x)
        assert x == size * index
        workers.add(pid.item())
    return workers


def barrier(rank):
    dist.barrier()


def check_workers_hide_no_death(ranks):
    """Kills the last rank, and checks that the others name it although its forked workers live.

    The workers inherited the rank's file descriptors. If they kept its connections open, the other
    ranks would notice nothing until the timeout.
    """
    workers = set().union(*ranks.run(train_with_workers))
    *survivors, victim = range(ranks.size)
    try:
        ranks.signal(victim, signal.SIGKILL)
        killed = time.monotonic()
        errors = ranks.errors(barrier, on=survivors)
        assert time.monotonic() - killed < 3  # far below the group's timeout of 60 s
        assert {(type(error), error.ranks) for error in errors} == {
            (accel.PeerLostError, (victim,))
        }
    finally:
        for pid in workers:
            os.kill(pid, signal.SIGKILL)
