"""The self-test of `accel doctor --check`: runs all-reduces on several ranks and checks them.

The doctor runs it in a child process, and reads the one line of JSON that it prints.
"""

import itertools
import json

import torch
import torch.distributed as dist

from ..collectives.api import all_reduce
from ..collectives.explanation import explain
from ..errors import AccelError
from ..launcher import launch_info
from ..ops import ReduceOp
from ..platforms.registry import current_platform
from ..runtime.job import Context, init, shutdown
from ..runtime.processes import spawn
from ..tensors import dtypes
from . import timing

_MAX_RANKS = 8
_TIMEOUT_SECONDS = 120
_DTYPES = (torch.float32, torch.bfloat16, torch.float16, torch.float64, torch.int16, torch.int64)


def main() -> None:
    try:
        if launch_info().world_size > 1:
            summary = _check(init(_TIMEOUT_SECONDS))
            shutdown()
        else:
            summary = spawn(_check, max(2, min(current_platform().device_count(), _MAX_RANKS)))[0]
        outcome = {"passed": True, "summary": summary}
    except AccelError as error:
        outcome = {"passed": False, "summary": str(error)}
    print("\n" + json.dumps(outcome), flush=True)


def _check(ctx: Context) -> str:
    """Runs the self-test on one rank, and returns a summary. Raises if any result is wrong."""
    init(_TIMEOUT_SECONDS)
    reducers: dict[str, None] = {}
    cases = itertools.product(_DTYPES, ReduceOp, (7, 300_001), (False, True))
    for dtype, op, numel, deterministic in cases:
        if op is ReduceOp.MEAN and not dtype.is_floating_point:
            continue
        values = timing.rank_data(ctx.rank, numel, dtype).to(ctx.device)
        reducer = explain(values, op=op, deterministic=deterministic).reducer
        result = all_reduce(values, op, deterministic=deterministic)
        right = timing.is_right(result, ctx.world_size, op, exact=deterministic)
        timing.check(right, f"{op.name} of {numel} {dtype} values on {reducer}")
        reducers[reducer] = None
    # Use three ranks where possible: a MEAN over a power of two would hide an inexact division.
    group = dist.new_group([0, 1, 2]) if ctx.world_size > 3 else None
    rounds_alike = True
    if group is None or ctx.rank < 3:
        for dtype in dtypes.FLOATS:
            rounds_alike &= _rounds_as_the_cpu(ctx, dtype, group)
    timing.check(rounds_alike, "a deterministic reduction of subnormals, infinities and NaN")
    total = all_reduce(ctx.rank + 0.5)
    timing.check(total == ctx.world_size**2 / 2, "SUM of Python numbers")

    summary = f"all results were right on {ctx.world_size} ranks"
    summary += f" ({ctx.platform.name}, through {', '.join(reducers)})"
    if list(reducers) == ["host"]:
        summary += f"; {ctx.platform.dist_backend} was not tried: it needs a device for each rank"
    return summary


def _rounds_as_the_cpu(ctx: Context, dtype: torch.dtype, group: dist.ProcessGroup | None) -> bool:
    """Returns whether deterministic all-reduces give the same bits on the device as on the CPU.

    The inputs are random bit patterns. Half get the smallest exponents, to cover subnormals.
    """
    generator = torch.Generator().manual_seed(ctx.rank)
    noise = torch.randint(256, (4096, dtype.itemsize), generator=generator, dtype=torch.uint8)
    noise[::2, -1] &= 0x83 if dtype.itemsize == 1 else 0x80
    same = True
    for op in ReduceOp:
        results = [
            all_reduce(noise.to(device).view(dtype), op, group, deterministic=True)
            for device in (ctx.device, "cpu")
        ]
        same &= torch.equal(*(result.view(torch.uint8).cpu() for result in results))
    return same
