"""Measures tokens per second of a tensor-parallel SmolLM2 on the CPU, with accel and with gloo.

The model is split as in examples/tensor_parallel_llama.py, and both variants are compiled with
Inductor. The weights are random, which avoids a download and does not affect the speed.
"""

import argparse
import copy
import functools
import os
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from transformers import LlamaConfig, LlamaForCausalLM

import accel

sys.path.insert(0, str(Path(__file__).parents[1] / "examples"))
from tensor_parallel_llama import generate, shard

SMOLLM2 = {
    "vocab_size": 49152,
    "hidden_size": 576,
    "intermediate_size": 1536,
    "num_attention_heads": 9,
    "num_key_value_heads": 3,
    "tie_word_embeddings": True,
}
PROMPT_TOKENS, NEW_TOKENS, ROUNDS = 36, 32, 7


def tokens_a_second(ctx: Any, threads: int, layers: int) -> dict[str, list[float]]:
    torch.set_num_threads(threads)
    torch.manual_seed(0)
    whole = LlamaForCausalLM(LlamaConfig(num_hidden_layers=layers, **SMOLLM2)).eval()
    prompt, gloo = torch.randint(1000, (1, PROMPT_TOKENS)), dist.new_group(backend="gloo")

    def add_on_gloo(x: Tensor) -> Tensor:
        dist.all_reduce(x, group=gloo)
        return x

    def prepared(add_up: Callable[[Tensor], Tensor], backend: Any) -> Callable[[], list[int]]:
        model = copy.deepcopy(whole)
        shard(model, ctx.rank, ctx.world_size, add_up)
        decode = torch.compile(model, backend=backend, fullgraph=True)
        return functools.partial(generate, model, decode, prompt, NEW_TOKENS)

    ways = {
        "accel": prepared(accel.all_reduce, accel.fusion.Backend()),
        "gloo": prepared(add_on_gloo, "inductor"),
    }
    assert ways["accel"]() == ways["gloo"]()
    speeds: dict[str, list[float]] = {name: [] for name in ways}
    for _ in range(ROUNDS):
        for name, run in ways.items():
            accel.barrier()
            start = time.perf_counter()
            speeds[name].append(len(run()) / (time.perf_counter() - start))
    return speeds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--threads", type=int, default=4, help="threads for each of the 3 ranks")
    parser.add_argument("--layers", type=int, default=30)
    options = parser.parse_args()
    os.environ["ACCEL_PLATFORM"] = "cpu"
    speeds = accel.spawn(tokens_a_second, 3, options.threads, options.layers)[0]
    for name, found in speeds.items():
        print(f"{name}: {statistics.median(found):.1f} ({min(found):.1f} to {max(found):.1f})")
    print(f"{statistics.median(speeds['accel']) / statistics.median(speeds['gloo']):.2f}x")


if __name__ == "__main__":
    main()
