"""Times the torch.distributed backend "accel" against gloo, on collectives and training steps.

    python benchmarks/backend.py --ranks 4,8

Both backends run interleaved in the same processes. Their results are checked before timing.
"""

import argparse
import functools
import os
import warnings
from collections.abc import Callable

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard

import accel
from accel.cli import timing
from accel.cli.bench_options import format_size, parse_sizes, positive
from accel.runtime.job import Context

VOCABULARY, WIDTH, LAYERS = 8192, 512, 8
Groups = dict[str, dist.ProcessGroup]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--ranks", default="4,8")
    parser.add_argument("--sizes", type=parse_sizes, default="64,4K,64K,1M,16M,128M")
    parser.add_argument("--rounds", type=positive, default=7)
    parser.add_argument("--tokens", default="64", help="tokens per rank and training step")
    parser.add_argument("--threads", type=positive, help="training threads (default: cores/ranks)")
    parser.add_argument("--symmetric", action="store_true", help="FSDP2's buffers in shared memory")
    parser.add_argument("--only", choices=["collectives", "DDP", "FSDP2"])
    options = parser.parse_args()
    os.environ["ACCEL_PLATFORM"] = "cpu"
    print(timing.describe_host(), flush=True)
    for size in options.ranks.split(","):
        accel.spawn(run_rank, int(size), options)


def run_rank(ctx: Context, options: argparse.Namespace) -> None:
    # Newer torch deprecates some of the functions used here, but older torch lacks the new names.
    warnings.simplefilter("ignore")
    assert (dist.get_backend(), accel.explain(0).reducer) == ("accel", "shm")
    groups = {"accel": dist.group.WORLD, "gloo": dist.new_group(backend="gloo")}

    def show(*cells: object) -> None:
        if ctx.rank == 0:
            print("|", " | ".join(map(str, (ctx.world_size, *cells))), "|", flush=True)

    threads = options.threads or torch.get_num_threads()
    torch.set_num_threads(1)
    for nbytes in options.sizes if options.only in (None, "collectives") else ():
        figures = [
            both(time_collective(name, groups, nbytes, options.rounds), 1e6)
            for name in ("all_reduce", "all_gather", "reduce_scatter")
        ]
        show(format_size(nbytes), *figures)
    torch.set_num_threads(threads)
    for kind in ("DDP", "FSDP2"):
        for tokens in options.tokens.split(",") if options.only in (None, kind) else ():
            seconds = time_training(kind, groups, int(tokens), options)
            show(kind, threads, tokens, both(seconds, 1e3))


def both(seconds: dict[str, float], scale: float) -> str:
    """Formats two table cells: accel's and gloo's times multiplied by `scale`, and the speed-up."""
    ours, theirs = seconds["accel"] * scale, seconds["gloo"] * scale
    return f"{ours:,.0f} / {theirs:,.0f} | {theirs / ours:.{2 if theirs < 3 * ours else 1}f}"


def time_collective(name: str, groups: Groups, nbytes: int, rounds: int) -> dict[str, float]:
    """Checks and times the float32 collective `name`, and returns seconds per call by backend.

    `nbytes` is the size of the input or the output, whichever is larger.
    """
    rank, size = dist.get_rank(), dist.get_world_size()
    numel = max(1, nbytes // 4 // size)
    values = timing.rank_data(rank, size * numel, torch.float32)
    whole, part = values.clone(), values[:numel].clone()
    call, result = {
        "all_reduce": (functools.partial(dist.all_reduce, whole), whole),
        "all_gather": (functools.partial(dist.all_gather_into_tensor, whole, part), whole),
        "reduce_scatter": (functools.partial(dist.reduce_scatter_tensor, part, whole), part),
    }[name]
    if name == "all_gather":
        right = torch.cat(
            [timing.rank_data(r, size * numel, torch.float32)[:numel] for r in range(size)]
        )
    else:
        right = timing.expected(size, size * numel, torch.float32, accel.ReduceOp.SUM)
        right = right if name == "all_reduce" else right.chunk(size)[rank]

    def reset() -> None:
        whole.copy_(values)
        part.copy_(values[:numel])

    calls = {backend: functools.partial(call, group=group) for backend, group in groups.items()}
    for backend, run in calls.items():
        reset()
        run()
        slack = 0 if backend == "accel" else 1e-3
        timing.check(bool((result - right).abs_().max() <= slack), f"{backend}'s {name}")
    return timing.compare(calls, reset, rounds)


def time_training(
    kind: str, groups: Groups, length: int, options: argparse.Namespace
) -> dict[str, float]:
    generator = torch.Generator().manual_seed(dist.get_rank())
    tokens = torch.randint(VOCABULARY, (1, length + 1), generator=generator)
    steps = {
        backend: make_step(kind, group, tokens, options.symmetric)
        for backend, group in groups.items()
    }
    for _ in range(3):  # warm-up: DDP rebuilds its buckets, and AdamW allocates its state
        ours, theirs = (step() for step in steps.values())
        timing.check(abs(ours - theirs) < 1e-3 * theirs, f"{kind}'s loss")
    return timing.compare(steps, lambda: None, options.rounds)


def transformer() -> nn.Sequential:
    """Returns a model of 34 million parameters, with the same weights on every rank."""
    torch.manual_seed(0)
    layers = [
        nn.TransformerEncoderLayer(WIDTH, 8, 4 * WIDTH, dropout=0, batch_first=True)
        for _ in range(LAYERS)
    ]
    return nn.Sequential(nn.Embedding(VOCABULARY, WIDTH), *layers, nn.Linear(WIDTH, VOCABULARY))


def make_step(
    kind: str, group: dist.ProcessGroup, tokens: torch.Tensor, is_symmetric: bool
) -> Callable[[], float]:
    """Returns a function that runs one AdamW training step."""
    model = transformer()
    if kind == "DDP":
        model = nn.parallel.DistributedDataParallel(model, process_group=group)
    else:
        mesh = DeviceMesh.from_group(group, "cpu")
        for module in (*model[1:-1], model):
            fully_shard(module, mesh=mesh)
            module.set_allocate_memory_from_process_group_for_comm(is_symmetric)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4, fused=True)

    def step() -> float:
        optimizer.zero_grad()
        loss = nn.functional.cross_entropy(model(tokens[:, :-1])[0], tokens[0, 1:])
        loss.backward()
        optimizer.step()
        return loss.item()

    return step


if __name__ == "__main__":
    main()
