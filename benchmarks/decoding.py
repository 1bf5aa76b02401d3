"""Times accel's attention kernel on long caches against cuDNN and FlashInfer, and its NVFP4.

    pip install flashinfer-python
    python benchmarks/decoding.py

Each sequence decodes one token, with 32 query heads and 8 key heads of size 128, in a CUDA graph.
"""

import functools
from collections.abc import Callable

import flashinfer
import torch
from attention import Shape, microseconds, operands
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

import accel
from accel.tensors import nvfp4

BATCHES, KEYS = (1, 4, 16, 64), (256, 1024, 4096, 32768)
FP8, SCALE = torch.float8_e4m3fn, 1 / 32
Call = Callable[[], Tensor]


def flashinfers(q: Tensor, k: Tensor, v: Tensor) -> dict[str, Call]:
    """Returns FlashInfer's ways to decode. The batched one has each sequence as one page."""
    (batch, heads, _, size), (_, key_heads, keys, _) = q.shape, k.shape
    scales = {"k_scale": SCALE, "v_scale": SCALE} if k.dtype is FP8 else {}
    workspace = torch.zeros(128 << 20, dtype=torch.uint8, device="cuda")
    # Its split-KV decoding splits between pages, so they must be small.
    page = 16
    pages = [t.unflatten(2, (-1, page)).transpose(1, 2).flatten(0, 1).contiguous() for t in (k, v)]
    wrapper = flashinfer.BatchDecodeWithPagedKVCacheWrapper(
        workspace, "HND", use_tensor_cores=True, backend="fa2"
    )
    indices = torch.arange(len(pages[0]) + 1, dtype=torch.int32, device="cuda")
    layout = indices[:: keys // page].contiguous(), indices[:-1], indices.new_full((batch,), page)
    wrapper.plan(*layout, heads, key_heads, size, page, q_data_type=q.dtype, kv_data_type=k.dtype)
    ways = {"batched": functools.partial(wrapper.run, q[:, :, 0], tuple(pages), **scales)}
    if batch == 1:
        single = flashinfer.single_prefill_with_kv_cache
        given = q[:, :, 0], k[0], v[0]
        ways["single"] = functools.partial(single, *given, kv_layout="HND", backend="fa2", **scales)
    return ways


def cudnn(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
        return scaled_dot_product_attention(q, k, v, enable_gqa=True)


def compare(ways: dict[str, Call], calls: int) -> dict[str, float]:
    """Checks that `ways` agree, and returns their times. "flashinfer" is its fastest way."""
    first, *others = (way().flatten().float() for way in ways.values())
    assert all((other - first).norm() < 0.02 * first.norm() for other in others)
    times = microseconds(ways, calls)
    return times | {"flashinfer": min(times["batched"], times.get("single", times["batched"]))}


def decoding_row(batch: int, keys: int) -> str:
    q, k, v = operands(Shape(batch, 1, keys))
    calls = 20 if batch * keys < 1 << 18 else 3
    ours = functools.partial(accel.attention, backend="triton")
    ways = {"accel": lambda: ours(q, k, v), "cudnn": lambda: cudnn(q, k, v)}
    wide = compare(ways | flashinfers(q, k, v), calls)
    cache, scale = [(t / SCALE).to(FP8) for t in (k, v)], torch.full((), SCALE, device="cuda")
    ways = {"accel": lambda: ours(q, *cache, k_scale=scale, v_scale=scale)}
    narrow = compare(ways | flashinfers(q, *cache), calls)
    times = wide["cudnn"], wide["flashinfer"], wide["accel"], narrow["flashinfer"], narrow["accel"]
    cells = [f"{time:,.1f}" for time in times]
    cells.insert(3, f"{times[2] / min(times[:2]):.2f}")
    return f"| {batch} | {keys:,} | {' | '.join(cells)} | {times[4] / times[3]:.2f} |"


def nvfp4_row(batch: int, keys: int) -> str:
    """The unfused form is the faster attention, cuDNN's or accel's, and a compiled encoding."""
    tensors, scale = operands(Shape(batch, 1, keys)), torch.full((), 0.001, device="cuda")
    encode = torch.compile(nvfp4.encode, dynamic=False)
    ways = {
        "cudnn": lambda: encode(cudnn(*tensors).reshape(batch, -1), scale),
        "accel": lambda: encode(accel.attention(*tensors).reshape(batch, -1), scale),
        "fused": lambda: accel.attention(*tensors, output_scale=scale, out_dtype=nvfp4.DTYPE),
    }
    results = [way()[0].view(torch.uint8).flatten() for way in ways.values()]
    assert (results[1] != results[2]).float().mean() < 0.01
    times = microseconds(ways)
    apart, fused = min(times["cudnn"], times["accel"]), times["fused"]
    return f"| {batch} | {keys:,} | {apart:.1f} | {fused:.1f} | {apart / fused:.2f} |"


def main() -> None:
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}, in microseconds")
    print("| Batch | Keys | cuDNN | FlashInfer | accel | Ratio | FP8: FlashInfer | accel | Ratio |")
    for batch in BATCHES:
        for keys in KEYS:
            print(decoding_row(batch, keys), flush=True)
    print("\n| Batch | Keys | NVFP4, unfused | Fused | Speed-up |")
    for batch in BATCHES[:3]:
        for keys in KEYS[:2]:
            print(nvfp4_row(batch, keys), flush=True)


if __name__ == "__main__":
    main()
