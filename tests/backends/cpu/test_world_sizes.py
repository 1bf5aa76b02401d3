"""Tests that the shm and gloo reducers give the reference's bits at many world sizes."""

import hashlib
import math
import os

import pytest
import torch
import torch.distributed as dist

import accel
from accel.backends.cpu.net.gloo_tree import Role, schedule
from accel.testing.conformance import reference
from support import patches
from support.ranks import assert_ranks_agree, on

pytestmark = pytest.mark.slow

# The sizes rise and fall across three limits: the largest one-shot all-reduce, the largest tensor
# that fits in the gloo reducer's first message, and the size of a chunk.
NUMELS = [1, 300_001, 0, 256, 257, 32_768, 7, 32_769, 1000, 700_003, 16, 4099]


@pytest.mark.distributed([1, 2, 3, 4, 6, 8, 9, 12], fresh=True)
@on("gloo")
def test_consecutive_calls_equal_the_reference(rank, world_size):
    os.environ["ACCEL_CPU_TRANSPORT"] = "shm"
    groups = {"gloo": None, "shm": dist.new_group()}
    cases = [(torch.float32, "sum", numel) for numel in NUMELS]
    cases += [(torch.bfloat16, "mean", numel) for numel in (5, 70_001, 513)]
    cases += [(torch.int32, "sum", 6 * world_size)]
    cases += [
        (dtype, op, numel)
        for dtype in reference.DTYPES
        for op, numel in zip(reference.ops_for(dtype), (1500, 33, 1500, 33), strict=False)
    ]
    digests = {transport: hashlib.sha256() for transport in groups}
    for seed, (dtype, op, numel) in enumerate(cases):
        tensors = reference.random_tensors(seed, world_size, numel, dtype)
        right = reference.reduce(tensors, op)
        for transport, group in groups.items():
            name, before = patches.cpu_reducer_activity(group)
            if seed % 2 or (op == "mean" and not dtype.is_floating_point):
                result = accel.all_reduce(tensors[rank], op, group)
            else:
                result = accel.all_reduce_(tensors[rank].clone(), op, group)
            assert accel.explain(tensors[rank], group, op=op).reducer == name == transport
            assert patches.cpu_reducer_activity(group)[1] > before
            reference.assert_same_bits(result, right)
            digests[transport].update(reference.raw(result))
    # Unlike `assert_same_bits`, the digests also compare the payloads of NaNs.
    assert digests["shm"].digest() == digests["gloo"].digest()
    assert_ranks_agree(digests["shm"].digest())


@pytest.mark.parametrize("size", [*range(1, 70), 127, 129, 1000, 1025])
def test_the_gloo_schedule_builds_the_canonical_tree_in_log_depth(size):
    level = list(range(size))
    while len(level) > 1:
        level = [
            frozenset(level[i : i + 2]) if i + 1 < len(level) else level[i]
            for i in range(0, len(level), 2)
        ]

    pending, held, rounds = schedule(size), list(range(size)), 0
    while any(pending):
        ready = [
            (rank, *steps[0])
            for rank, steps in enumerate(pending)
            if steps and pending[steps[0].peer][0].peer == rank
        ]
        assert ready, "deadlock"
        before, rounds = list(held), rounds + 1
        for rank, peer, role in ready:
            pending[rank].pop(0)
            if role is not Role.SEND:
                both = frozenset([before[rank], before[peer]])
                held[rank] = both if role is Role.SWAP else before[peer]
    assert held == level * size
    assert rounds <= 2 * math.ceil(math.log2(size))
