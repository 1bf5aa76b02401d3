"""Times the forward and backward passes of the two sequence-parallel matmuls, on CPU ranks.

The leading matmul follows an all-gather, and the trailing matmul precedes a reduce-scatter. The
baselines are the matmuls alone, and the matmuls with torch's collectives over gloo.
"""

import argparse
import functools
import os
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

import accel
from accel.cli import timing
from accel.parallel import sequence_parallel_leading_matmul, sequence_parallel_trailing_matmul

Move = Callable[[torch.Tensor], torch.Tensor]
HEADER = (
    "| Threads | Shape | Matmuls | torch (communicating) | shm unfused | shm fused (over matmuls)"
    " | gloo unfused | gloo fused (hidden of torch's, of unfused) |"
)


def by_hand(gather: Move, scatter: Move, x: Any, up: Any, down: Any, seed: Any) -> None:
    """Runs the same six matmuls and five collectives as `with_accel`, without autograd.

    `seed` is the gradient of the output.
    """
    with torch.no_grad():
        hidden = gather(x) @ up
        scatter(hidden @ down)
        whole = gather(seed)
        for_hidden, _ = whole @ down.t(), hidden.t() @ whole
        scatter(for_hidden @ up.t())
        gather(x).t() @ for_hidden


def with_accel(group: Any, fuse: bool, x: Any, up: Any, down: Any, seed: Any) -> None:
    (hidden,) = sequence_parallel_leading_matmul(x, [up], fuse=fuse, process_group=group)
    y = sequence_parallel_trailing_matmul(hidden, down, fuse=fuse, process_group=group)
    torch.autograd.grad(y, (x, up, down), seed)


def measure(ctx: Any, options: argparse.Namespace) -> None:
    gloo, groups = dist.new_group(backend="gloo"), {}
    for transport in ("shm", "gloo"):
        os.environ["ACCEL_CPU_TRANSPORT"] = transport
        groups[transport] = dist.new_group()
        assert accel.explain(1, groups[transport]).reducer == transport

    def gather(part: torch.Tensor) -> torch.Tensor:
        whole = part.new_empty(len(part) * ctx.world_size, part.shape[1])
        dist.all_gather_into_tensor(whole, part.detach(), gloo)
        return whole

    def scatter(whole: torch.Tensor) -> torch.Tensor:
        part = whole.new_empty(len(whole) // ctx.world_size, whole.shape[1])
        dist.reduce_scatter_tensor(part, whole, group=gloo)
        return part

    for threads in options.threads:
        torch.set_num_threads(threads)
        for sequence, width, hidden in options.shapes:
            x, seed = torch.randn(2, sequence // ctx.world_size, width)
            inputs = [t.clone().requires_grad_() for t in (x, torch.randn(width, hidden))]
            inputs += [torch.randn(hidden, width, requires_grad=True), seed]
            ready = gather(x)
            calls = {
                "matmuls": functools.partial(by_hand, lambda _, ready=ready: ready, lambda t: t),
                "torch": functools.partial(by_hand, gather, scatter),
            }
            for transport, group in groups.items():
                calls[f"{transport} unfused"] = functools.partial(with_accel, group, False)
                calls[f"{transport} fused"] = functools.partial(with_accel, group, True)
            ready_calls = {name: functools.partial(call, *inputs) for name, call in calls.items()}
            times = timing.compare(ready_calls, lambda: None, options.rounds)
            if ctx.rank == 0:
                print(f"| {threads} | {sequence} x {width} x {hidden} | {row(times)} |", flush=True)


def row(times: dict[str, float]) -> str:
    """Formats one row of the table, with times in milliseconds.

    A variant's communication time is its time minus that of the matmuls alone. The last cell gives
    the share of torch's, and of unfused accel's, communication time that fusing hides.
    """
    ms = {name: f"{seconds * 1000:.{1 + (seconds < 0.01)}f}" for name, seconds in times.items()}
    beyond = {name: seconds - times["matmuls"] for name, seconds in times.items()}
    hidden = [1 - beyond["gloo fused"] / beyond[plain] for plain in ("torch", "gloo unfused")]
    return " | ".join(
        [
            ms["matmuls"],
            f"{ms['torch']} ({beyond['torch'] / times['torch']:.0%})",
            ms["shm unfused"],
            f"{ms['shm fused']} ({times['shm fused'] / times['matmuls']:.2f}x)",
            ms["gloo unfused"],
            f"{ms['gloo fused']} ({hidden[0]:.0%}, {hidden[1]:.0%})",
        ]
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, default=4)
    parser.add_argument("--threads", type=int, nargs="+", default=[3, 4, 2], help="for each rank")
    parser.add_argument(
        "--shapes",
        type=lambda text: tuple(map(int, text.split("x"))),
        nargs="+",
        default=[(4096, 1024, 640), (1024, 512, 512), (1024, 256, 2048)],
        help="each as SEQUENCExWIDTHxHIDDEN, where HIDDEN is the hidden size per rank",
    )
    parser.add_argument("--rounds", type=int, default=11)
    options = parser.parse_args()
    os.environ["ACCEL_PLATFORM"] = "cpu"
    print(HEADER, "|---" * 8 + "|", sep="\n", flush=True)
    accel.spawn(measure, options.ranks, options)


if __name__ == "__main__":
    main()
