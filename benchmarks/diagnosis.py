"""Measures what the diagnosis of stalls costs: per call, per tick, and for a job of 1,024 ranks.

python benchmarks/diagnosis.py

With a GPU, it times only a call on NCCL.
"""

import statistics
import sys
import threading
import time
import timeit
from pathlib import Path

import torch
import torch.distributed as dist

import accel
from accel.comm.communicator import communicator_for
from accel.diagnosis import watcher
from accel.diagnosis.analysis import analyse
from accel.diagnosis.boards import Job
from accel.diagnosis.exchange import Exchange
from accel.diagnosis.report import finding_of
from accel.diagnosis.responder import Responder
from accel.runtime.job import Context

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from support.stalls import CountingStore, mesh, one_round


def healthy_job(ctx: object) -> list[float]:
    """Returns a call's microseconds without and with the recorder, and a tick's."""
    comm, x = communicator_for(None), torch.zeros(16)
    channel = next(each.channel for each in comm.cpu_reducers() if each.name == "shm")
    times = {0: [], comm.recorder.address: []}
    for _ in range(200):
        for address, found in times.items():
            channel.record_into(address)
            accel.barrier()
            found.append(timeit.timeit(lambda: accel.all_reduce_(x), number=2000) / 2000 * 1e6)
    tick = timeit.timeit(lambda: watcher._current._tick(0.0), number=1000) * 1e3
    return [*map(statistics.median, times.values()), tick]


def on_a_gpu(ctx: Context) -> list[list[float]]:
    """Returns each round's microseconds for a call on NCCL, with the watcher idle and at work."""
    x, observing = torch.zeros(16, device=ctx.device), watcher._current._observing
    # Each rank calls a group of its own, so that ranks on one GPU do not wait for each other.
    alone = dist.new_subgroups(1, backend="nccl")[0]

    def mean() -> float:
        ctx.platform.synchronize()
        calls, started = 0, time.perf_counter()
        # This spans two of the watcher's ticks.
        while (seconds := time.perf_counter() - started) < 0.5:
            dist.all_reduce(x, group=alone)
            calls += 1
        return seconds / calls * 1e6

    mean()  # the first call connects
    times = []
    for _ in range(7):
        with observing:  # keeps the watcher from its work
            idle = mean()
        times.append((idle, mean()))
    return [*map(sorted, zip(*times, strict=True))]


def polls_per_second() -> float:
    store, job = CountingStore(dist.HashStore()), Job("job", 8, None, False)
    responder, started = Responder(job, 0, lambda in_detail: mesh(8, [])[0]), time.monotonic()
    threading.Timer(10, responder.stop).start()
    responder._respond(Exchange(store, job))
    return (store.requests - 1) / (time.monotonic() - started)


def main() -> None:
    if accel.current_platform().is_cuda_alike():
        for name, times in zip(("idle", "at work"), accel.spawn(on_a_gpu, 2)[0], strict=True):
            spread = f"{statistics.median(times):.2f} us ({times[0]:.2f} to {times[-1]:.2f})"
            print(f"dist.all_reduce on NCCL, with the watcher {name}: {spread}")
        return
    without, recorded, tick = accel.spawn(healthy_job, 2)[0]
    print(f"64 B all-reduce, 2 ranks: {without:.2f} us, and {recorded:.2f} us when recorded")
    print(f"one tick of the watcher: {tick:.0f} us")
    print(f"a healthy rank on several hosts: {polls_per_second():.1f} requests a second")
    for size in (128, 1024):
        store = CountingStore(dist.HashStore())
        one_round(store, size)
        link = Exchange(store.store, Job("job", size, None, False))
        started = time.perf_counter()
        lines = finding_of(analyse(link.answers(1))).lines
        print(
            f"{size} ranks: {time.perf_counter() - started:.2f} s to read and analyse,"
            f" {len(lines)} lines, {store.requests} requests, {store.bytes >> 10} KiB"
        )


if __name__ == "__main__":
    main()
