"""Patches of accel's private names that shrink a size, count calls or simulate a host.

Every patch raises if its target does not exist. A plain assignment would create the name instead,
and the test would silently stop covering what it claims to.

A helper that takes `monkeypatch` is undone after the test. Without one, the patch lasts as long as
the process, which suits only ranks that are not reused.

Do not choose a reducer here. Use a transport of `support.ranks`, or an ACCEL_* variable.
"""

import collections
import contextlib
import functools
import importlib.util
import sys
import time
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from accel.comm import communicator, dispatch

# Targets are strings, so that importing this module does not load the C++ extension.
# `hide_the_extension` works only in a process that has not loaded it.
_CPU, _GENERIC, _GPU = (f"accel.backends.{name}" for name in ("cpu", "generic", "gpu"))


def _replace(target, value, monkeypatch=None):
    (monkeypatch or pytest.MonkeyPatch()).setattr(target, value)


# Sizes and time limits.


def shrink_codec_chunks(numel):
    """Makes the plain-torch codecs work on about `numel` values at a time, on every device."""
    _replace(f"{_GENERIC}.lossy.PIECE", {True: numel, False: numel})


def give_cores(count, monkeypatch=None, grain=4096):
    """Makes groups that are set up from now on use up to `count` threads, on small tensors too."""
    _replace(f"{_CPU}.kernels.threads.own_cores", lambda: count, monkeypatch)
    _replace(f"{_CPU}.kernels.threads.GRAIN_BYTES", grain, monkeypatch)


def shrink_ordered_chunks(nbytes):
    """Makes the "ordered" reducer split tensors into pieces of about `nbytes`.

    It also lowers the size up to which that reducer uses a single all-gather, so that small tensors
    cover both of its algorithms.
    """
    _replace(f"{_GENERIC}.ordered.PIECE_BYTES", nbytes)
    _replace(f"{_GENERIC}.ordered.GATHER_BYTES", nbytes // 4)


def shrink_gpu_kernels():
    """Makes small tensors take several programs, rounds and launches of the Triton kernels."""
    import triton.language as tl

    from accel.backends.gpu.common.chips import Chip
    from accel.backends.gpu.quick import channel

    chip, plan = Chip(4, 227 << 10), channel._Plan(256, 2, 8)
    _replace(f"{_GPU}.common.chips.describe", lambda device: chip)
    _replace(f"{_GPU}.ipc.device_sync.POLLS_PER_CHECK", tl.constexpr(4))
    _replace(f"{_GPU}.quick.channel.ONE_SHOT_BYTES", 1024)
    _replace(f"{_GPU}.quick.channel._LONGEST_LAUNCH", 9000)
    _replace(f"{_GPU}.quick.channel._plan", lambda size, bits, itemsize: plan)
    _replace(f"{_GPU}.quick.channel._SELF_TEST_NUMELS", (100, 1024))
    _replace(f"{_GPU}.sequence.window.SLOTS_BYTES", 20 << 10)


def shorten_self_test():
    """Makes the self-test of peer memory time out after one second."""
    _replace(f"{_GPU}.ipc.watchdog.SELF_TEST_SECONDS", 1)


def shorten_grace(seconds, monkeypatch=None):
    """Makes a call that waits behind a running callback ask for a vote after `seconds`."""
    _replace("accel.comm.chooser.GRACE_SECONDS", seconds, monkeypatch)


def pause_before_taking_a_turn(monkeypatch):
    """Makes a thread pause just before it waits for its turn, so that other threads act first."""
    from accel.comm.call_queue import CallQueue

    original = CallQueue.take_turn
    monkeypatch.setattr(CallQueue, "take_turn", lambda *given: time.sleep(0.05) or original(*given))


def shorten_patience(seconds, monkeypatch=None):
    """Makes ranks with different callbacks or threads pair their calls by order after `seconds`."""
    _replace("accel.comm.chooser.PATIENCE_SECONDS", seconds, monkeypatch)


def norm_in_two_exchanges():
    """Returns a context in which the fused norm kernel treats every tensor as large.

    With more than two ranks, the kernel then uses its two-shot all-reduce.
    """
    target = f"{_GPU}.quick.norm_plan"
    return mock.patch.multiple(target, _MAX_DIRECT_BYTES=0, _MAX_QUIET_BYTES=0)


def fuse_at_any_size(monkeypatch=None):
    """Makes the sequence-parallel matmuls overlap their transfers, however small the tensors."""
    _replace("accel.comm.transfers.MIN_ROWS", 1, monkeypatch)
    _replace(f"{_CPU}.net.reducers.MIN_BACKGROUND_BYTES", 0, monkeypatch)
    _replace(f"{_CPU}.net.gloo_transfers.MIN_BYTES", 0, monkeypatch)
    _replace(f"{_CPU}.shm.transfers.MIN_BYTES", 0, monkeypatch)
    _replace(f"{_GENERIC}.library.MIN_PART_BYTES", 0, monkeypatch)
    set_hidden_per_row(1 << 30, monkeypatch)


def set_hidden_per_row(ratio, monkeypatch):
    """Sets the ratio of hidden size to rows above which a rank multiplies all rows at once.

    At or below that ratio, a sequence-parallel matmul runs one matmul per range of rows, so that
    the matmuls overlap with the transfers.
    """
    _replace("accel.parallel.products.HIDDEN_PER_ROW", ratio, monkeypatch)


def limit_shm_transfers(nbytes, monkeypatch):
    """Limits each of the sequence-parallel matmuls' shared buffers to `nbytes` per rank."""
    _replace(f"{_CPU}.shm.transfers.MAX_BYTES", nbytes, monkeypatch)


def limit_gloo_scratch(nbytes, monkeypatch):
    """Makes the gloo transfers keep their buffers only for sequences of at most `nbytes`."""
    _replace(f"{_CPU}.net.gloo_transfers.MAX_KEPT_BYTES", nbytes, monkeypatch)


def spin_before_sleeping():
    """Makes this rank spin briefly before it sleeps, when it waits for gloo in the world group."""
    from accel.backends.cpu.gloo.link import Link

    pytest.MonkeyPatch().setattr(Link.of(dist.group.WORLD), "spin_seconds", 0.0005)


# Counting calls.


def record_transfers(monkeypatch=None):
    """Returns a set that collects the names of the `Transfers` classes used from now on.

    Each forward or backward pass of a sequence-parallel matmul chooses one such class to move its
    data.
    """
    from accel.comm import transfers

    names = set()

    def recording(spec):
        found = transfers.transfers_for(spec)
        names.add(type(found).__name__)
        return found

    _replace("accel.parallel.schedules.transfers_for", recording, monkeypatch)
    return names


def count_reducer_calls(function):
    """Calls `function`. Returns its result and the number of calls that it made to reducers."""
    with (
        mock.patch.object(dispatch, "choose", wraps=dispatch.choose) as choose,
        # Numbers then take the route that is counted.
        mock.patch(f"{_CPU}.shm.reducer.ShmReducer.reduce_numbers", return_value=None),
    ):
        return function(), choose.call_count


def cpu_reducer_activity(group):
    """Returns the name of the group's CPU reducer, and a number that grows only when it runs."""
    reducer = communicator.communicator_for(group).reducers(torch.device("cpu"))[-1]
    if reducer.name == "shm":
        return "shm", reducer.channel.steps()
    if not isinstance(reducer.all_reduce, mock.Mock):
        reducer.all_reduce = mock.Mock(wraps=reducer.all_reduce)
    return "gloo", reducer.all_reduce.call_count


def recording_gloo_sends():
    """Returns a context that yields a mock, which records each message that accel sends by gloo."""
    from accel.backends.cpu.gloo.link import Link

    return mock.patch.object(Link, "send", autospec=True, side_effect=Link.send)


@contextlib.contextmanager
def counting_fused_calls(group=None):
    """Yields a Counter of the group's fused all-reduce and norm calls, by the reducer's name.

    A call that the fast path fuses counts as "shm". A call that falls back to a separate all-reduce
    and norm is not counted.
    """
    counts = collections.Counter()

    def counted(reducer, run, *arguments):
        counts[reducer.name] += 1
        run(*arguments)

    def counted_fast_path(run, *arguments):
        if is_fused := run(*arguments):
            counts["shm"] += 1
        return is_fused

    def repeated(norms, key):
        if repeat := dict.get(norms, key):
            counts["quick-reduce"] += 1
        return repeat

    comm = communicator.communicator_for(group)
    with contextlib.ExitStack() as stack:
        for reducer in comm.reducers(torch.get_default_device()):
            run = functools.partial(counted, reducer, reducer.all_reduce_rms_norm)
            stack.enter_context(mock.patch.object(reducer, "all_reduce_rms_norm", run))
        if comm.prepared:
            norms = comm.prepared.norms
            stack.enter_context(mock.patch.object(norms, "get", functools.partial(repeated, norms)))
        if comm.fast_path_norm:
            run = functools.partial(counted_fast_path, comm.fast_path_norm)
            stack.enter_context(mock.patch.object(comm, "fast_path_norm", run))
        yield counts


# Simulated hosts.


def move_to_host(name, monkeypatch=None):
    """Makes this rank report that it is on the host `name`. Affects groups created afterwards."""
    _replace("accel.base.host.identity", lambda: name, monkeypatch)


def move_to_container(name):
    """Makes this rank report that it runs in the container `name`.

    accel does not compare device numbers between containers, since each may have its own device 0.
    """
    _replace("accel.base.host.device_namespace", lambda: name)


def set_core_count(count, monkeypatch):
    """Makes this rank report that it may run on `count` CPU cores."""
    _replace("accel.base.host.usable_cores", functools.partial(range, count), monkeypatch)


def hide_the_extension():
    """Makes importing the C++ extension fail, as after an install without a compiler."""
    name = f"{_CPU}._native"
    assert name not in sys.modules, "the extension is already loaded"
    assert importlib.util.find_spec(name), "there is no extension to hide"
    sys.modules[name] = None
