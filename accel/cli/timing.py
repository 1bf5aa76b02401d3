"""Helpers for benchmarking collectives: test data, checks of the results, and fair timing."""

import random
import statistics
import time
from collections.abc import Callable, Mapping
from typing import TypeAlias

import torch

from .. import __version__
from ..base import cgroup, host
from ..collectives.api import all_reduce, all_reduce_
from ..errors import AccelError
from ..ops import ReduceOp
from ..tensors import numerics

#: Makes a number of calls, and returns the mean seconds per call on the slowest rank.
Batch: TypeAlias = Callable[[int], float]

_BATCH_SECONDS = 0.02
_MAX_CALLS = 10_000
_PERIOD = 65521


def rank_data(rank: int, numel: int, dtype: torch.dtype) -> torch.Tensor:
    """Returns random input for `rank`, which any other rank can reproduce.

    Large tensors repeat a short random sequence, so the expected result is cheap to compute. The
    sequence has a prime length, so that it does not line up with chunk boundaries.
    """
    generator = torch.Generator().manual_seed(rank)
    period = (torch.randn(min(numel, _PERIOD), generator=generator) * 100).to(dtype)
    return _repeat(period, numel)


def expected(size: int, numel: int, dtype: torch.dtype, op: ReduceOp) -> torch.Tensor:
    """Returns the reduction of `rank_data` over `size` ranks, computed without communicating."""
    parts = [rank_data(rank, min(numel, _PERIOD), dtype) for rank in range(size)]
    period = torch.empty_like(parts[0])
    numerics.reduce_into(op, parts, period)
    return _repeat(period, numel)


def is_right(result: torch.Tensor, size: int, op: ReduceOp, exact: bool) -> bool:
    """Returns whether `result` is a correct reduction of `rank_data` over `size` ranks.

    With `exact`, it must equal `expected`. Otherwise a floating-point SUM or MEAN may differ by the
    rounding error of adding in another order.
    """
    result = result.cpu()
    right = expected(size, result.numel(), result.dtype, op)
    if exact or not result.is_floating_point() or op in (ReduceOp.MAX, ReduceOp.MIN):
        return torch.equal(result, right)
    numel = min(result.numel(), _PERIOD)
    magnitude = sum(rank_data(rank, numel, result.dtype).double().abs() for rank in range(size))
    bound = torch.finfo(result.dtype).eps * (size if op is ReduceOp.SUM else 2) * magnitude
    errors = (result.double() - right.double()).abs()
    return bool((errors <= _repeat(torch.as_tensor(bound), result.numel())).all())


def relative_error(result: torch.Tensor, size: int, op: ReduceOp) -> float:
    """Returns the relative L2 error of `result` against the float64 reduction of `rank_data`.

    Returns 0 for anything but a floating-point SUM or MEAN.
    """
    if op in (ReduceOp.MAX, ReduceOp.MIN) or not result.is_floating_point():
        return 0.0
    numel = min(result.numel(), _PERIOD)
    period = torch.stack([rank_data(rank, numel, result.dtype) for rank in range(size)]).double()
    exact = _repeat(period.sum(0) if op is ReduceOp.SUM else period.mean(0), result.numel())
    return float((result.cpu() - exact).norm() / exact.norm())


def _repeat(period: torch.Tensor, numel: int) -> torch.Tensor:
    return period.repeat(-(-numel // period.numel()))[:numel]


def check(right: bool, what: str) -> None:
    """Raises on every rank if `right` is false on any rank. Every rank must call this."""
    if not all_reduce(right, ReduceOp.MIN):
        raise AccelError(f"{what} gave a wrong result")


def compare(
    calls: Mapping[str, Callable[[], object]],
    reset: Callable[[], object],
    rounds: int,
    synchronize: Callable[[], object] = lambda: None,
) -> dict[str, float]:
    """Times each of `calls`, and returns its seconds per call. Every rank must call this."""
    batches = {name: batch_of(call, reset, synchronize) for name, call in calls.items()}
    return take_turns(batches, rounds)


def batch_of(
    call: Callable[[], object],
    reset: Callable[[], object],
    synchronize: Callable[[], object] = lambda: None,
) -> Batch:
    """Returns a function that times `call`.

    `reset` restores the inputs before each batch. `synchronize` waits for the device to finish.
    """

    def time_batch(count: int) -> float:
        reset()
        all_reduce_(torch.zeros(1))  # acts as a barrier
        call()  # untimed warm-up: wakes the library's threads and fills the caches
        synchronize()
        start = time.perf_counter()
        for _ in range(count):
            call()
        synchronize()
        return all_reduce((time.perf_counter() - start) / count, ReduceOp.MAX)

    return time_batch


def take_turns(batches: Mapping[str, Batch], rounds: int) -> dict[str, float]:
    """Returns the median over `rounds` of each batch's time. Every rank must call this.

    Each round times every batch in turn, so that machine noise affects them all alike. The order
    changes, because a batch is slower right after one that has put the ranks to sleep.
    """
    counts = {}
    for name, time_batch in batches.items():
        guess = time_batch(1)
        if guess < _BATCH_SECONDS / 10:
            guess = time_batch(10)
        counts[name] = max(1, min(_MAX_CALLS, round(_BATCH_SECONDS / guess)))
    times: dict[str, list[float]] = {name: [] for name in batches}
    for number in range(rounds):
        for name in random.Random(number).sample(list(batches), len(batches)):
            times[name].append(batches[name](counts[name]))
    return {name: statistics.median(samples) for name, samples in times.items()}


def describe_host() -> dict[str, object]:
    return {
        "processor": host.processor(),
        "cores": cgroup.core_count(),
        "accel": __version__,
        "torch": torch.__version__,
    }
