"""Times a training step with `micro_batches` against DDP's own accumulation with `no_sync`.

    python benchmarks/micro_batches.py --ranks 3,4,6,8

Both train the transformer of backend.py, in the same processes, on the same micro-batches.
"""

import argparse
import contextlib
import os
from collections.abc import Callable

import torch
from backend import VOCABULARY, transformer
from torch import nn

import accel
from accel.cli import timing
from accel.cli.bench_options import positive
from accel.runtime.job import Context


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--ranks", default="3,4,6,8")
    parser.add_argument("--count", type=positive, default=24, help="micro-batches in a step")
    parser.add_argument("--tokens", type=positive, default=64, help="tokens in a micro-batch")
    parser.add_argument("--rounds", type=positive, default=5)
    options = parser.parse_args()
    os.environ["ACCEL_PLATFORM"] = "cpu"
    print(timing.describe_host())
    print("| Ranks x threads | torch, ms | accel, ms | Ratio | torch's peak, MiB | accel's |")
    for size in map(int, options.ranks.split(",")):
        print(accel.spawn(run_rank, size, options)[0], flush=True)


def run_rank(ctx: Context, options: argparse.Namespace) -> str:
    steps = {name: make_step(ctx, options, name == "accel") for name in ("torch", "accel")}
    for _ in range(2):  # warm-up: DDP rebuilds its buckets, and AdamW allocates its state
        theirs, ours = (step() for step in steps.values())
        timing.check(abs(ours - theirs) < 1e-3 * theirs, "the loss")
    theirs, ours = (
        each * 1e3 for each in timing.compare(steps, lambda: None, options.rounds).values()
    )
    peaks = " | ".join(f"{accel.all_reduce(peak_of(step), 'max') >> 20}" for step in steps.values())
    shape = f"{ctx.world_size} x {torch.get_num_threads()}"
    return f"| {shape} | {theirs:,.0f} | {ours:,.0f} | {ours / theirs:.2f} | {peaks} |"


def peak_of(step: Callable[[], float]) -> int:
    """Returns the most bytes of tensors that `step` holds, beyond those that outlive it."""
    with torch.profiler.profile(profile_memory=True) as profile:
        step()
    events = [
        each for each in profile.profiler.kineto_results.events() if each.name() == "[memory]"
    ]
    changes = [each.nbytes() for each in sorted(events, key=lambda each: each.start_ns())]
    return int(torch.tensor(changes).cumsum(0).max())


def make_step(ctx: Context, options: argparse.Namespace, is_accels: bool) -> Callable[[], float]:
    model = nn.parallel.DistributedDataParallel(transformer())
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4, fused=True)
    batch = torch.randint(VOCABULARY, (options.count, 1, options.tokens + 1))
    mine = torch.arange(options.count).chunk(ctx.world_size)[ctx.rank].tolist()

    def loss_of(index: int) -> torch.Tensor:
        return nn.functional.cross_entropy(model(batch[index, :, :-1])[0], batch[index, 0, 1:])

    def with_accel() -> float:
        with accel.parallel.micro_batches(model, options.count) as step:
            for index in step:
                step.backward(loss_of(index))
        return step.loss.item()

    def with_torch() -> float:
        total = 0.0
        for index in mine:
            with contextlib.nullcontext() if index == mine[-1] else model.no_sync():
                (loss := loss_of(index) / len(mine)).backward()
            total += loss.item()
        return accel.all_reduce(total, "mean")

    def step() -> float:
        loss = with_accel() if is_accels else with_torch()
        optimizer.step()
        optimizer.zero_grad()
        return loss

    return step


if __name__ == "__main__":
    main()
