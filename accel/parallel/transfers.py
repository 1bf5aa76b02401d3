"""Moves the parts of a sequence between ranks: in the background, or at once.

A sequence is `[ranks, rows, width]` here.
"""

import functools
from collections.abc import Callable, Iterator
from datetime import timedelta

import torch
from torch import Tensor

from .. import host, movement, work
from ..launcher import launch_info
from ..ops import Collective, ReduceOp
from ..reduction import Reduction
from ..routing import Route

# For a smaller part, handing it to another thread or stream costs more than it can hide.
_LEAST_BYTES_ON_CPU, _LEAST_BYTES_ON_DEVICE = 4 << 20, 1 << 20
# A matmul of fewer rows spends much of its time on reading the weight.
_LEAST_ROWS = 256
_LONGER_THAN_ANY_TIMEOUT = timedelta(days=4000)

Wait = Callable[[], object]


def pays_to_overlap(route: Route, device: torch.device, nbytes: int) -> bool:
    """In this rank's view, for parts of that size."""
    if device.type != "cpu":
        return nbytes >= _LEAST_BYTES_ON_DEVICE
    if nbytes < _LEAST_BYTES_ON_CPU:
        return False
    # Moving data is work for a core, which must not be one that the matmul is using.
    ranks_here = launch_info().local_world_size or route.size
    return len(host.usable_cores()) >= ranks_here * (torch.get_num_threads() + 1)


class Transfers:
    """Ranks must give it equal values: these decide which calls it makes."""

    def __init__(self, route: Route, overlaps: bool, rows: int) -> None:
        self._route, self.overlaps = route, overlaps
        # Nothing hides the last piece's transfer, so it is the smaller one.
        last = rows // 4 if self.overlaps and rows // 4 * route.size >= _LEAST_ROWS else 0
        #: Runs of rows in every rank's part, for sums that are sent as they are made.
        self.pieces = [slice(0, rows - last), slice(rows - last, rows)][: 1 + bool(last)]

    def gather(self, part: Tensor, whole: Tensor) -> Wait:
        return self._start(functools.partial(movement.all_gather, self._route), part, whole)

    def gather_in_turn(self, part: Tensor, whole: Tensor) -> Iterator[int]:
        """Yields each rank once its part is there, this one first."""
        route = self._route
        whole[route.rank] = part

        def send(root: int, tensor: Tensor, _: Tensor) -> None:
            movement.broadcast(route, tensor, root)

        waits = [self._start(functools.partial(send, r), t, t) for r, t in enumerate(whole)]
        yield route.rank
        for rank, wait in enumerate(waits):
            wait()
            if rank != route.rank:
                yield rank

    def sum_into(self, addends: Tensor, out: Tensor) -> Wait:
        """`addends` has one for each rank. `out` gets the sum of all that are for this rank."""
        sums = Reduction(self._route, ReduceOp.SUM, True, collective=Collective.REDUCE_SCATTER)
        return self._start(sums.into, addends, out)

    def _start(self, call: Callable[[Tensor, Tensor], None], source: Tensor, out: Tensor) -> Wait:
        job = functools.partial(call, source, out)
        if not self.overlaps:
            self._route.run(job)
            return lambda: None
        started = work.start(self._route, work.Plan(job, (source, out)))
        # Without a limit, the waiting thread might run the job, but only sometimes. Selective
        # checkpointing must see the same operators when it runs the forward again.
        return functools.partial(started.wait, _LONGER_THAN_ANY_TIMEOUT)
