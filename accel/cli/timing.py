"""Times competing all-reduces fairly, across ranks."""

import contextlib
import platform
import statistics
import time
from collections.abc import Callable, Mapping
from pathlib import Path

import torch

from .. import __version__, numerics
from ..collectives import all_reduce, all_reduce_
from ..errors import AccelError
from ..host import usable_cores
from ..ops import ReduceOp

_BATCH_SECONDS = 0.02
_MOST_CALLS = 10_000
_PERIOD = 65521


def rank_data(rank: int, numel: int, dtype: torch.dtype) -> torch.Tensor:
    """Random values that any rank can work out again. A prime period keeps that cheap."""
    generator = torch.Generator().manual_seed(rank)
    period = (torch.randn(min(numel, _PERIOD), generator=generator) * 100).to(dtype)
    return period.repeat(-(-numel // period.numel()))[:numel]


def expected(size: int, numel: int, dtype: torch.dtype, op: ReduceOp) -> torch.Tensor:
    """The reduction of every rank's `rank_data`, worked out locally."""
    parts = [rank_data(rank, min(numel, _PERIOD), dtype) for rank in range(size)]
    period = torch.empty_like(parts[0])
    numerics.reduce_into(op, parts, period)
    return period.repeat(-(-numel // period.numel()))[:numel]


def check(right: bool, what: str) -> None:
    """Raises on every rank if any rank's result was wrong."""
    if not all_reduce(right, ReduceOp.MIN):
        raise AccelError(f"{what} gave a wrong result")


def compare(
    calls: Mapping[str, Callable[[], object]], reset: Callable[[], object], rounds: int
) -> dict[str, float]:
    """Seconds per call: the median over rounds of the slowest rank's mean over a batch.

    The contenders take turns within each round, so that all meet the same noise.
    """
    counts = {}
    for name, call in calls.items():
        guess = _time_batch(call, reset, 1)
        if guess < _BATCH_SECONDS / 10:
            guess = _time_batch(call, reset, 10)
        counts[name] = max(1, min(_MOST_CALLS, round(_BATCH_SECONDS / guess)))
    times: dict[str, list[float]] = {name: [] for name in calls}
    for _ in range(rounds):
        for name, call in calls.items():
            times[name].append(_time_batch(call, reset, counts[name]))
    return {name: statistics.median(samples) for name, samples in times.items()}


def _time_batch(call: Callable[[], object], reset: Callable[[], object], count: int) -> float:
    reset()
    all_reduce_(torch.zeros(1))  # start together
    call()  # untimed: wakes the contender's threads and fills the caches
    start = time.perf_counter()
    for _ in range(count):
        call()
    return all_reduce((time.perf_counter() - start) / count, ReduceOp.MAX)


def describe_host() -> dict[str, object]:
    processor = platform.machine()
    with contextlib.suppress(OSError, StopIteration):
        lines = Path("/proc/cpuinfo").read_text().splitlines()
        processor = next(line for line in lines if line.startswith("model name")).split(": ")[-1]
    return {
        "processor": processor,
        "cores": len(usable_cores()),
        "accel": __version__,
        "torch": torch.__version__,
    }
