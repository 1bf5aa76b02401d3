"""One rank of a job of four that stalls in each way named in its arguments.

    python stalling_rank.py FOLDER BACKEND SCENARIO...

Each stall lasts until a file of its name appears in FOLDER. Unless BACKEND is "init", the script
does not import accel.
"""

import ctypes
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist

FOLDER, BACKEND, *SCENARIOS = sys.argv[1:]
UNTIL_RELEASED = 'until [ -e "$RELEASE" ]; do sleep 0.05; done'


def fetch():
    while not os.path.exists(os.environ["RELEASE"]):
        time.sleep(0.05)  # the data loader


def reduce(group, **options):
    if BACKEND == "hccl":  # the stubs of CANN can neither fill nor read a tensor
        dist.all_reduce(torch.empty(4096, device="npu"), group=group)
        return torch.npu.synchronize()
    work = dist.all_reduce(tensor := torch.ones(4096), group=group, **options)
    return work or tensor[0].item()  # a device's host runs ahead until it needs a value


def asleep():
    """Rank 0 waits for rank 1 and rank 1 for rank 3, but rank 3 is the cause."""
    if rank == 3:
        fetch()
    reduce(dp)
    reduce(tp)


def skipped():
    if rank == 2:
        fetch()
    reduce(None)


def skipped_first():
    """NCCL connects a group in its first call."""
    if rank == 2:
        fetch()
    reduce(unused)


def opposite_orders():
    first, second = (tp, other_tp) if rank % 2 else (other_tp, tp)
    if rank < 2:
        work = reduce(first, async_op=True)
        fetch()
        reduce(second)
        work.wait()
    reduce(None)


def unmatched_recv():
    if rank == 0:
        dist.recv(tensor := torch.ones(3), 3, tag=7)
        tensor[0].item()
    elif rank == 3:
        fetch()
        dist.send(torch.ones(3), 0, tag=7)


def another_unmatched_recv():
    """NCCL connects two ranks at their first message, and blocks the host only in that one."""
    unmatched_recv()


def unmatched_irecv():
    """Rank 0 waits for rank 1's message, and rank 1 for rank 3 to take another."""
    if rank == 0:
        message = dist.P2POp(dist.irecv, tensor := torch.zeros(3), 1, tag=4)
        dist.batch_isend_irecv([message])[0].wait()
        assert tensor.tolist() == [1] * 3
    elif rank == 1:
        work = dist.isend(torch.ones(1 << 20), 3)
        assert work.wait()
        dist.send(torch.ones(3), 0, tag=4)
    elif rank == 3:
        fetch()
        assert dist.recv(torch.ones(1 << 20)) == 1


def unmatched_batch():
    """On HCCL, this leaves ranks 0 and 3 a sequence number ahead of the others."""
    if rank == 3:
        fetch()
    if rank in (0, 3):
        kind = dist.isend if rank else dist.irecv
        dist.batch_isend_irecv([dist.P2POp(kind, torch.empty(3, device="npu"), 3 - rank)])
    reduce(None)


def late_after_a_destroyed_group():
    """torch_npu keeps that group's counters, which end where those of "tp" will be."""
    short_lived = dist.new_group()
    for _ in range(3):
        reduce(short_lived)
    dist.destroy_process_group(short_lived)
    time.sleep(1)
    if rank == 3:
        fetch()
    reduce(tp)
    reduce(None)


def late_to_a_new_group():
    if rank == 2:
        fetch()
    dist.new_group([0, 2], group_desc="pair", backend="gloo" if BACKEND == "hccl" else None)
    reduce(None)


def stopped(who=3):
    if rank == who:
        subprocess.Popen(["sh", "-c", f"{UNTIL_RELEASED}; kill -CONT $PPID"])
        os.kill(os.getpid(), signal.SIGSTOP)
    reduce(None)


def stopped_store():
    stopped(who=0)


def holds_the_gil():
    if rank == 2:
        ctypes.PyDLL(None).system(UNTIL_RELEASED.encode())
    reduce(None)


def different_calls():
    """The job does not recover from this."""
    dist.barrier() if rank == 1 else reduce(None)


def straggler():
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(8, 8))
    is_released = torch.zeros(())
    for step in range(10**6):
        time.sleep(0.02 * (rank == 2))
        model(torch.ones(8)).sum().backward()
        dist.all_reduce(is_released.fill_(os.path.exists(os.environ["RELEASE"])))
        # By now the ranks' uneven start is no longer among the recent calls.
        if step == 150:
            Path(FOLDER, "warm").touch()
        if is_released:
            return


torch.set_num_threads(1)
if BACKEND == "init":
    import accel

    accel.init()
else:
    if BACKEND == "nccl":
        torch.set_default_device("cuda:0")
        os.environ["NCCL_HOSTID"] = os.environ["RANK"]  # lets the ranks share the GPU
    dist.init_process_group(BACKEND)
rank = dist.get_rank()
tp = dist.new_subgroups_by_enumeration([[0, 1], [2, 3]], group_desc="tp")[0]
dp = dist.new_subgroups_by_enumeration([[0, 2], [1, 3]], group_desc="dp")[0]
other_tp = dist.new_subgroups_by_enumeration([[0, 1], [2, 3]], group_desc="ep")[0]
unused = dist.new_group(group_desc="new")
for each in (tp, dp, other_tp):
    reduce(each)
for scenario in SCENARIOS:
    os.environ["RELEASE"] = os.path.join(FOLDER, scenario)
    dist.barrier()
    Path(FOLDER, f"{scenario}.began").touch()
    globals()[scenario]()
dist.barrier()
dist.destroy_process_group()
