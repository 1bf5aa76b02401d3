"""Times the tensor-parallel linear layers on one GPU against cuBLAS, at Llama-8B's shapes.

    python benchmarks/linear.py

The values are bfloat16, and each call is replayed from a CUDA graph. There is one rank.
"""

import functools

import torch
from attention import microseconds
from torch.nn.functional import linear

from accel.parallel import column_parallel_linear, row_parallel_linear

TOKENS, BLOCKS = (1, 16, 40, 128, 300, 512, 1024, 4096), 8
#: Each layer's function, outputs and inputs.
LAYERS = {
    "q, k and v": (column_parallel_linear, 6144, 4096),
    "gate and up": (column_parallel_linear, 28672, 4096),
    "o": (row_parallel_linear, 4096, 4096),
    "down": (row_parallel_linear, 4096, 14336),
}


def cell(name: str, tokens: int) -> str:
    layer, outputs, inputs = LAYERS[name]
    x, weight = (
        torch.randn(n, inputs, dtype=torch.bfloat16, device="cuda") for n in (tokens, outputs)
    )
    ways = {
        "cublas": functools.partial(linear, x, weight),
        "accel": functools.partial(layer, x, weight, blocks=BLOCKS),
    }
    theirs, ours = (way().float() for way in ways.values())
    assert (ours - theirs).norm() < 0.005 * theirs.norm()
    times = microseconds(ways, 5)
    return f"{times['accel'] / times['cublas']:.2f} of {times['cublas']:,.0f} us"


def main() -> None:
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}: accel's time / cuBLAS's")
    print(f"| Tokens | {' | '.join(map(str, TOKENS))} |")
    for name in LAYERS:
        print(f"| {name} | {' | '.join(cell(name, tokens) for tokens in TOKENS)} |", flush=True)


if __name__ == "__main__":
    main()
