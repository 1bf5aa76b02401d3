"""Checks that quick-reduce's kernels give correct sums on this host, before a group uses them."""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch

from accel.comm.members import Members
from accel.ops import ReduceOp
from accel.tensors import numerics

if TYPE_CHECKING:
    from ..common.triton_support import Launch
    from .channel import Channel

#: Tensor sizes for the one-shot and the two-shot kernel. Each runs several times with different
#: data, to detect reads of stale data from an earlier call.
NUMELS = (1000, 1 << 18) * 3


class SelfTest:
    def __init__(self, channel: Channel, members: Members, device: torch.device) -> None:
        """Prepares the inputs, and compiles and loads the kernels without launching them.

        A compile error thus surfaces before any rank waits for this one inside a kernel.
        """
        self._cases: list[tuple[torch.Tensor, torch.Tensor]] = []
        self._launches: list[Launch] = []
        for seed, numel in enumerate(NUMELS):
            generator = torch.Generator("cpu").manual_seed(seed)
            shape = members.size, numel
            parts = torch.randn(shape, generator=generator, dtype=torch.bfloat16, device="cpu")
            mine = parts[members.rank].to(device, copy=True)
            self._cases.append((mine, numerics.pairwise_sum(parts)))
            self._launches += channel.launches(mine, mine, ReduceOp.SUM, "fp")
        for launch in self._launches:
            launch.load()

    def run(self) -> bool:
        """Runs the all-reduces, and returns whether all match the CPU's sums. Collective."""
        for launch in self._launches:
            launch.run()
        return all(torch.equal(result.cpu(), expected) for result, expected in self._cases)
