"""Times `accel.attention` with an FP8 output against torch's attention followed by quantisation.

The baseline's quantisation is compiled with `torch.compile`. Every variant is captured in a CUDA
graph, and their replays are interleaved.
"""

import contextlib
import functools
import statistics
import warnings
from collections.abc import Callable, Mapping
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

import accel

CALLS, ROUNDS = 20, 15
TORCHS = {
    "cudnn": SDPBackend.CUDNN_ATTENTION,
    "flash": SDPBackend.FLASH_ATTENTION,
    "efficient": SDPBackend.EFFICIENT_ATTENTION,
}


class Shape(NamedTuple):
    batch: int
    queries: int
    keys: int
    heads: int = 32
    key_heads: int = 8
    size: int = 128


SHAPES = (
    *(Shape(batch, 1, keys) for batch in (1, 8, 64) for keys in (128, 256, 512, 4096)),
    Shape(24, 1, 512),
    Shape(8, 1, 256, 32, 32),
    Shape(8, 1, 256, 9, 3, 64),
    *(Shape(1, length, length) for length in (64, 256, 512, 2048, 8192)),
    Shape(8, 512, 512),
    Shape(1, 1024, 1024, 9, 3, 64),
)


def operands(shape: Shape) -> tuple[Tensor, Tensor, Tensor]:
    """Returns q, k and v. q is token-major, as from a projection, and k and v are as in a cache."""
    draw = functools.partial(torch.randn, dtype=torch.bfloat16, device="cuda")
    k, v = draw(2, shape.batch, shape.key_heads, shape.keys, shape.size)
    return draw(shape.batch, shape.queries, shape.heads, shape.size).transpose(1, 2), k, v


@torch.compile(dynamic=False)
def quantize(heads: Tensor, scale: Tensor) -> Tensor:
    narrow = (heads.float() / scale).clamp(-448, 448).to(torch.float8_e4m3fn)
    return narrow.transpose(1, 2).contiguous()


def microseconds(ways: Mapping[str, Callable[[], object]], calls: int = CALLS) -> dict[str, float]:
    """Captures each callable in a CUDA graph, and returns its median microseconds per call."""
    graphs = {name: torch.cuda.CUDAGraph() for name in ways}
    for name, way in ways.items():
        with torch.cuda.graph(graphs[name]):
            for _ in range(calls):
                way()
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    times: dict[str, list[float]] = {name: [] for name in ways}
    for _ in range(ROUNDS):
        for name, graph in graphs.items():
            graph.replay()  # untimed: keeps the GPU busy while the timed replay is queued
            start.record()
            graph.replay()
            end.record()
            end.synchronize()
            times[name].append(start.elapsed_time(end) * 1000 / calls)
    return {name: statistics.median(found) for name, found in times.items()}


def row(shape: Shape) -> str:
    """Checks and times one shape, and returns its row of the Markdown table."""
    tensors, scale = operands(shape), torch.full((), 0.01, device="cuda")
    options = {"is_causal": shape.queries > 1, "output_scale": scale}

    def apart(kernel: SDPBackend) -> Tensor:
        with sdpa_kernel(kernel):
            heads = scaled_dot_product_attention(
                *tensors, is_causal=shape.queries > 1, enable_gqa=True
            )
        return quantize(heads, scale).transpose(1, 2)

    ways, right = {}, None
    for name, kernel in TORCHS.items():
        with contextlib.suppress(RuntimeError), warnings.catch_warnings(record=True):
            right = apart(kernel).float()  # raises if that kernel does not support the shape
            ways[name] = functools.partial(apart, kernel)
    torchs = list(ways)
    for name in ("triton", "auto"):
        ways[name] = functools.partial(accel.attention, *tensors, backend=name, **options)
        torch.testing.assert_close(ways[name]().float(), right, rtol=0.13, atol=2)
    times = microseconds(ways)
    best = min(torchs, key=times.__getitem__)
    chosen = accel.select_attention_backend(*tensors, **options).backend
    cells = (
        *shape[:3],
        f"{shape.heads}/{shape.key_heads} of {shape.size}",
        f"{times[best]:.1f} {best}",
        f"{times['triton']:.1f}",
        f"{times['auto']:.1f} {chosen}",
        f"{times[best] / times['auto']:.2f}x",
    )
    return f"| {' | '.join(map(str, cells))} |"


def main() -> None:
    torch._dynamo.config.recompile_limit = 4 * len(SHAPES)
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}, in microseconds")
    print("| Batch | Queries | Keys | Heads | torch's fastest | `triton` | Chosen | Speed-up |")
    print("|--:" * 8 + "|")
    for shape in SHAPES:
        print(row(shape), flush=True)


if __name__ == "__main__":
    main()
