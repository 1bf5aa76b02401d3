"""Generates text with a Llama that is split over the ranks, and compiled with accel's fusions.

pip install transformers
torchrun --nproc-per-node 3 examples/tensor_parallel_llama.py "Why is the sky blue?"
"""

import sys
import time
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AutoModelForCausalLM, AutoTokenizer, StaticCache

import accel
import accel.fusion

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
Sum = Callable[[Tensor], Tensor]


class VocabularyPart(nn.Module):
    """This rank's shard of the embedding table.

    Tokens outside the shard embed to zero, so the all-reduce `add_up` gives the full embedding.
    """

    def __init__(self, whole: nn.Embedding, rank: int, size: int, add_up: Sum) -> None:
        super().__init__()
        parts = whole.weight.detach().tensor_split(size)
        self.first, self.add_up = sum(map(len, parts[:rank])), add_up
        self.weight = nn.Parameter(parts[rank].clone())

    def forward(self, tokens: Tensor) -> Tensor:
        rows = tokens - self.first
        inside = rows.clamp(0, len(self.weight) - 1)
        return self.add_up(
            nn.functional.embedding(inside, self.weight) * (rows == inside)[..., None]
        )


class Summed(nn.Module):
    """Wraps a row-parallel layer, and all-reduces its partial output with `add_up`."""

    def __init__(self, part: nn.Module, add_up: Sum) -> None:
        super().__init__()
        self.part, self.add_up = part, add_up

    def forward(self, x: Tensor) -> Tensor:
        return self.add_up(self.part(x))


def shard(model: Any, rank: int, size: int, add_up: Sum = accel.all_reduce) -> None:
    """Shards `model` in place: keeps this rank's attention heads, MLP slices and embedding rows."""
    config = model.config
    if config.num_key_value_heads % size:
        raise ValueError(f"{size} ranks do not divide {config.num_key_value_heads} key-value heads")

    def keep_part(linear: nn.Linear, dim: int) -> nn.Linear:
        linear.weight = nn.Parameter(linear.weight.detach().tensor_split(size, dim)[rank].clone())
        return linear

    model.model.embed_tokens = VocabularyPart(model.model.embed_tokens, rank, size, add_up)
    for layer in model.model.layers:
        heads, mlp = layer.self_attn, layer.mlp
        for linear in (heads.q_proj, heads.k_proj, heads.v_proj, mlp.gate_proj, mlp.up_proj):
            keep_part(linear, 0)
        heads.o_proj = Summed(keep_part(heads.o_proj, 1), add_up)
        mlp.down_proj = Summed(keep_part(mlp.down_proj, 1), add_up)
    config.num_attention_heads //= size
    config.num_key_value_heads //= size


@torch.no_grad()
def generate(model: Any, decode: Any, prompt: Tensor, count: int) -> list[int]:
    """Generates `count` tokens greedily. `model` runs the prompt, and `decode` each later step."""
    cache = StaticCache(model.config, max_cache_len=256)
    tokens, step, found = prompt, model, []
    for _ in range(count):
        # Pass the cache by position, because its keyword differs between versions of transformers.
        logits = step(tokens, None, None, cache, use_cache=True).logits
        tokens, step = logits[:, -1:].argmax(-1).clone(), decode
        found.append(int(tokens))
    return found


def tokenize(tokenizer: Any, question: str) -> Tensor:
    chat = [{"role": "user", "content": question}]
    text = tokenizer.apply_chat_template(chat, add_generation_prompt=True, tokenize=False)
    return tokenizer(text, return_tensors="pt").input_ids


def main() -> None:
    ctx, tokenizer = accel.init(), AutoTokenizer.from_pretrained(MODEL)
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32).eval()
    shard(model, ctx.rank, ctx.world_size)
    backend = accel.fusion.Backend()
    decode = torch.compile(model.to(ctx.device), backend=backend, fullgraph=True)
    prompt = tokenize(tokenizer, " ".join(sys.argv[1:]) or "Why is the sky blue?").to(ctx.device)
    generate(model, decode, prompt, 2)  # warm-up, which triggers compilation
    start = time.perf_counter()
    answer = generate(model, decode, prompt, 32)
    if ctx.rank == 0:
        print(tokenizer.decode(answer))
        print(f"{len(answer) / (time.perf_counter() - start):.1f} tokens a second")
        print(f"{backend.matches['all_reduce_rms_norm']} rewrites, such as {backend.report()[-1]}")
    accel.shutdown()


if __name__ == "__main__":
    main()
