"""Measures the sequence-parallel matmuls on one GPU.

First it times them on a single rank against `torch.matmul`, which shows their overhead. Then it
profiles two ranks, and reports how many transfers overlap a matmul. The two processes time-slice
the GPU, so their speed is meaningless, but each one's trace still shows the overlap.
"""

import argparse
import functools
import json
import statistics
import tempfile
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch

import accel
from accel.parallel import sequence_parallel_leading_matmul, sequence_parallel_trailing_matmul

SIDE = 4096
ROUNDS = 41


def random(*shape: int, dtype: torch.dtype = torch.bfloat16) -> torch.Tensor:
    return torch.randn(shape, dtype=dtype, device="cuda", requires_grad=True)


def microseconds(calls: Mapping[str, Callable[[], object]], count: int) -> dict[str, float]:
    """Returns each call's median microseconds, measured in batches of `count` calls.

    Every batch starts on an idle GPU, and the order of the calls rotates from round to round.
    """
    times: dict[str, list[float]] = {name: [] for name in calls}
    order = list(calls)
    for _ in range(ROUNDS):
        order.append(order.pop(0))
        for name in order:
            start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
            start.record()
            for _ in range(count):
                calls[name]()
            end.record()
            end.synchronize()
            times[name].append(start.elapsed_time(end) * 1000 / count)
    return {name: statistics.median(samples) for name, samples in times.items()}


def time_one_rank(ctx: Any) -> None:
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}")
    for dtype in (torch.bfloat16, torch.float16, torch.float32):
        x, w = (random(SIDE, SIDE, dtype=dtype) for _ in range(2))
        calls = {
            "matmul": functools.partial(torch.matmul, x, w),
            "leading": functools.partial(sequence_parallel_leading_matmul, x, [w]),
            "trailing": functools.partial(sequence_parallel_trailing_matmul, x, w),
        }
        for count in (20, 1):
            times = microseconds(calls, count)
            plain = times.pop("matmul")
            ratios = ", ".join(f"{name} {taken / plain:.3f}x" for name, taken in times.items())
            print(f"{dtype}, {count} in a row: torch.matmul {plain:.1f} us, {ratios}", flush=True)


def trace(ctx: Any, folder: Path) -> str:
    x, up, down = random(SIDE, SIDE), random(SIDE, SIDE), random(SIDE, SIDE)

    def step() -> None:
        (hidden,) = sequence_parallel_leading_matmul(x, [up])
        y = sequence_parallel_trailing_matmul(hidden, down)
        torch.autograd.grad(y, (x, up, down), x.detach())

    step()
    torch.cuda.synchronize()
    with torch.profiler.profile() as profile:
        accel.barrier()
        for _ in range(5):
            step()
        torch.cuda.synchronize()
    path = folder / f"rank{ctx.rank}.json"
    profile.export_chrome_trace(str(path))
    return f"rank {ctx.rank}: {overlap(json.loads(path.read_text())['traceEvents'])}"


def overlap(events: list[dict[str, Any]]) -> str:
    """Summarises how much the transfers in a profiler trace overlap the matmuls.

    A transfer is any memory copy on a stream that runs no matmul.
    """
    launchers = {e["args"]["External id"] for e in events if e["name"] == "aten::mm"}
    kernels = [e for e in events if e.get("cat") == "kernel"]
    matmuls = [e for e in kernels if e["args"].get("External id") in launchers]
    streams = {e["args"]["stream"] for e in matmuls}
    copies = [e for e in events if e.get("cat") == "gpu_memcpy"]
    transfers = [e for e in copies if e["args"]["stream"] not in streams]

    def shared(a: dict[str, Any], b: dict[str, Any]) -> float:
        return max(0, min(a["ts"] + a["dur"], b["ts"] + b["dur"]) - max(a["ts"], b["ts"]))

    beside = [sum(shared(transfer, matmul) for matmul in matmuls) for transfer in transfers]
    return (
        f"{sum(map(bool, beside))} of {len(transfers)} transfers overlap a matmul,"
        f" for {sum(beside):.0f} of their {sum(e['dur'] for e in transfers):.0f} us"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--traces", type=Path, help="a folder in which to keep the profiler traces")
    options = parser.parse_args()
    accel.spawn(time_one_rank, 1)
    with tempfile.TemporaryDirectory() as scratch:
        print(*accel.spawn(trace, 2, options.traces or Path(scratch)), sep="\n")


if __name__ == "__main__":
    main()
