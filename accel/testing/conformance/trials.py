"""What the checks share: the data of every rank, and noting which reducer was tried."""

import hashlib
from collections.abc import Callable, Iterator
from typing import Any

import pytest
import torch
from torch import Tensor

import accel
from accel.runtime.job import Context

from . import reference

#: The name of the property that lists a check's reducers.
REDUCER = "reducer"

# Around the sizes at which reducers change their algorithm. Only a few cases get them all.
_NUMELS = (1, 1001)
_MORE_NUMELS = (0, 32_769, 300_011)
_USUAL = {
    (torch.float32, "sum"),
    (torch.bfloat16, "mean"),
    (torch.float16, "max"),
    (torch.int32, "min"),
}


def cases(op: str) -> Iterator[tuple[int, torch.dtype, int]]:
    """A seed, a dtype and a number of elements."""
    for seed, dtype in enumerate(reference.DTYPES):
        if op in reference.ops_for(dtype):
            for numel in _NUMELS + _MORE_NUMELS * ((dtype, op) in _USUAL):
                yield seed, dtype, numel


def assert_repeats(result: Tensor, period: Tensor, what: str) -> None:
    wrong = (result.cpu().view(-1, period.numel()) != period).view(-1)
    first = wrong.view(torch.uint8).argmax() if wrong.any() else None
    assert first is None, f"{what}: {wrong.sum()} of {wrong.numel()} are wrong, from {first} on"


class Trial:
    """One rank's part in a check."""

    def __init__(self, ctx: Context, record: Callable[[str, object], None]) -> None:
        self.rank, self.size, self.device = ctx.rank, ctx.world_size, ctx.device
        self._record, self._reducers = record, set[str]()
        self._digest = hashlib.sha256()

    def data(self, seed: int, numel: int, dtype: torch.dtype) -> tuple[list[Tensor], Tensor]:
        """Every rank's tensor on the CPU, and a copy of this rank's on its device."""
        tensors = reference.random_tensors(seed, self.size, numel, dtype)
        return tensors, tensors[self.rank].to(self.device, copy=True)

    def repeated(self, period: Tensor, numel: int) -> Tensor:
        """On the device: `period`, often enough for `numel` values. That makes large ones cheap."""
        return period.to(self.device).repeat(-(-numel // period.numel()))

    def skip_if_kernels_share_a_device(self) -> None:
        """Quick-reduce's kernels wait for each other, so a shared GPU must take turns with them."""
        platform = accel.current_platform()
        is_shared = platform.is_cuda_alike() and self.size > platform.device_count()
        if is_shared and not platform.sharing_environment(self.rank):
            pytest.skip("needs a device for each rank")

    def note(self, tensor: Tensor, **options: Any) -> str:
        """Records, and returns, the reducer that takes such a call."""
        reducer = accel.explain(tensor, **options).reducer
        if reducer not in self._reducers:
            self._reducers.add(reducer)
            self._record(REDUCER, reducer)
        return reducer

    def keep(self, result: Tensor) -> Tensor:
        """For `assert_ranks_agree`."""
        self._digest.update(reference.raw(result))
        return result

    def assert_ranks_agree(self) -> None:
        mine = torch.tensor(list(self._digest.digest()), dtype=torch.uint8)
        everyone = accel.all_gather(mine).view(self.size, -1)
        odd = [rank for rank, theirs in enumerate(everyone) if not torch.equal(theirs, everyone[0])]
        assert not odd, f"the results on ranks {odd} have other bits than those on rank 0"
