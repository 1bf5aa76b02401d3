"""Times `all_reduce_rms_norm` against accel's all-reduce followed by a compiled add and RMSNorm.

    python benchmarks/rms_norm.py cpu
    python benchmarks/rms_norm.py gpu

With `cpu`, the ranks are processes. With `gpu`, they are streams on one GPU that replay CUDA
graphs, so no data crosses a link between GPUs.
"""

import argparse
import functools
import os
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

import accel
from accel.cli import timing
from accel.fusion import all_reduce_rms_norm
from accel.tensors import nvfp4
from accel.tensors.norm import Norm

WIDTH, EPS = 4096, 1e-5
TOKENS = (1, 4, 16, 64)


@torch.compile(dynamic=False)
def add_and_norm(total: Tensor, residual: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    total = total + residual
    return torch.nn.functional.rms_norm(total, [WIDTH], weight, EPS), total


@torch.compile(dynamic=False)
def add_norm_and_encode(total: Tensor, residual: Tensor, weight: Tensor, scale: Tensor) -> Any:
    total = total + residual
    return nvfp4.encode(torch.nn.functional.rms_norm(total, [WIDTH], weight, EPS), scale), total


def operands(tokens: int, device: str) -> list[Tensor]:
    shapes = (tokens, WIDTH), (tokens, WIDTH), (WIDTH,)
    return [torch.randn(shape, dtype=torch.bfloat16, device=device) for shape in shapes]


def cell(apart: float, fused: float) -> str:
    return f"{apart:.1f}, {fused:.1f} ({apart / fused:.2f}x)"


def time_on_the_cpu(x: Tensor, residual: Tensor, weight: Tensor) -> str:
    calls: dict[str, Callable[[], Any]] = {
        "apart": lambda: add_and_norm(accel.all_reduce(x), residual, weight),
        "fused": lambda: all_reduce_rms_norm(x, weight, EPS, residual=residual),
    }
    torch.testing.assert_close(calls["fused"](), calls["apart"](), atol=0.05, rtol=0.02)
    return cell(*(seconds * 1e6 for seconds in timing.compare(calls, lambda: None, 9).values()))


def cpu_row(ctx: Any, threads: int) -> str:
    torch.set_num_threads(threads)
    torch.manual_seed(ctx.rank)
    return " | ".join(time_on_the_cpu(*operands(tokens, "cpu")) for tokens in TOKENS)


def time_on_the_gpu(ranks: Any, tokens: int, scale: Tensor | None) -> str:
    from quick_reduce import microseconds

    by_rank = [operands(tokens, "cuda") for _ in ranks.channels]
    sums = [torch.empty_like(x) for x, _, _ in by_rank]
    reductions = ranks.calls([x.view(-1) for x, _, _ in by_rank], [t.view(-1) for t in sums], "fp")
    apart, fused, outs = [], [], []
    for rank, (x, residual, weight) in enumerate(by_rank):
        norm = functools.partial(add_and_norm, sums[rank], residual, weight)
        if scale is not None:
            norm = functools.partial(add_norm_and_encode, *norm.args, scale)
        norm()
        apart.append(lambda reduce=reductions[rank], norm=norm: (reduce(), norm()))
        outs.append((torch.empty_like(x) if scale is None else nvfp4.empty(x), torch.empty_like(x)))
        options = Norm(weight, EPS, residual, scale, x.dtype if scale is None else nvfp4.DTYPE)
        launch = ranks.channels[rank].norm_launch(x, options, *outs[-1])
        launch.load()
        fused.append(launch.run)
    times = [microseconds(ranks, work, 100) for work in (apart, fused)]
    for total, (_, residual, weight), found in zip(sums, by_rank, outs, strict=True):
        right = add_and_norm(total, residual, weight)
        if scale is None:
            torch.testing.assert_close(found, right, atol=0.05, rtol=0.02)
        else:
            assert (nvfp4.decode(*found[0], scale, x.dtype) - right[0]).norm() < 0.12 * right[
                0
            ].norm()
    return cell(*times)


def gpu_row(size: int, encodes: bool) -> str:
    from streams import StreamRanks

    ranks, scale = StreamRanks(size), torch.full((), 0.01, device="cuda") if encodes else None
    return " | ".join(time_on_the_gpu(ranks, tokens, scale) for tokens in TOKENS)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("where", choices=["cpu", "gpu"])
    parser.add_argument("--ranks", type=int, nargs="+", default=[2, 4, 8])
    parser.add_argument("--threads", type=int, default=1, help="threads for each CPU rank")
    parser.add_argument("--nvfp4", action="store_true", help="on the GPU, also encode the result")
    options = parser.parse_args()
    print("Microseconds unfused and fused, by number of tokens")
    print(f"| Ranks | {' | '.join(map(str, TOKENS))} |", "|--:" * 5 + "|", sep="\n")
    for size in options.ranks:
        if options.where == "cpu":
            os.environ["ACCEL_PLATFORM"] = "cpu"
            row = accel.spawn(cpu_row, size, options.threads)[0]
        else:
            row = gpu_row(size, options.nvfp4)
        print(f"| {size} | {row} |", flush=True)


if __name__ == "__main__":
    main()
