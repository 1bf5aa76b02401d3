"""What the checks share: the data of every rank, and noting which reducer was tried."""

import hashlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

import accel
from accel.runtime import Context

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
