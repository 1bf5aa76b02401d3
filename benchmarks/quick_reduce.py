"""Times quick-reduce's all-reduce kernels on one GPU, against a plain copy of the same tensors.

The ranks are streams of one process (see streams.py), so no data crosses a link between GPUs.

    python benchmarks/quick_reduce.py
"""

import functools
import statistics
from collections.abc import Callable, Sequence

import torch

from accel.tensors import codecs
from streams import StreamRanks

LARGE, SMALL = 32 << 20, 8 << 10  # bfloat16 values
ROUNDS = 9
WORST_ERROR = {"fp": 0.003, "int8": 0.008, "int6": 0.031, "int4": 0.126}


def microseconds(ranks: StreamRanks, work: Sequence[Callable[[], object]], times: int) -> float:
    """Returns the median microseconds per call, with `work[rank]` run `times` times in a graph."""
    graphs = ranks.capture(work, times)
    return statistics.median(ranks.replay(graphs) for _ in range(ROUNDS)) / times


def time_sum(ranks: StreamRanks, sources: list[torch.Tensor], codec: str, times: int) -> float:
    outs = [torch.full_like(source, torch.nan) for source in sources]
    taken = microseconds(ranks, ranks.calls(sources, outs, codec), times)
    exact = sum(source.float() for source in sources)
    assert (outs[0] - exact).norm() / exact.norm() < WORST_ERROR[codec]
    assert all(torch.equal(out, outs[0]) for out in outs)
    return taken


def time_copies(ranks: StreamRanks, sources: list[torch.Tensor]) -> float:
    """Returns the microseconds to copy all `sources`: the best of one stream and one per rank."""
    copies = [functools.partial(torch.empty_like(source).copy_, source) for source in sources]
    sequential = [lambda: [copy() for copy in copies]]
    return min(microseconds(ranks, work, 10) for work in (copies, sequential))


def main() -> None:
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}")
    print(f"| Ranks | Copies, us | {' | '.join(codecs.NAMES)} | 16 KiB `fp`, us |")
    print("|---" * 7 + "|")
    for size in (2, 4, 8):
        ranks = StreamRanks(size)
        sources = [torch.randn(LARGE, dtype=torch.bfloat16, device="cuda") for _ in range(size)]
        copies = time_copies(ranks, sources)
        ratios = [f"{time_sum(ranks, sources, codec, 10) / copies:.2f}" for codec in codecs.NAMES]
        small = time_sum(ranks, [source[:SMALL] for source in sources], "fp", 200)
        print(f"| {size} | {copies:.0f} | {' | '.join(ratios)} | {small:.1f} |", flush=True)


if __name__ == "__main__":
    main()
