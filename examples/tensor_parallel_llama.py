"""Generates text with a Llama that is split over the ranks, and compiled with accel's fusions.

pip install transformers
torchrun --nproc-per-node 3 examples/tensor_parallel_llama.py "Why is the sky blue?"

With `--experts` it runs a small Llama 4, a mixture of experts. Its weights are random, so its text
means nothing. With `--invariant` the logits have the same bits on any number of ranks.
"""

import argparse
import functools
import os
import time
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AutoModelForCausalLM, AutoTokenizer, Llama4TextConfig, StaticCache

import accel
import accel.fusion
from accel.parallel import column_parallel_linear, row_parallel_linear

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

    def forward(self, x: Tensor) -> Any:
        out = self.part(x)
        # A mixture of experts also returns its router's logits, which are equal on all ranks.
        return (self.add_up(out[0]), *out[1:]) if isinstance(out, tuple) else self.add_up(out)


def shard(model: Any, rank: int, size: int, add_up: Sum = accel.all_reduce) -> None:
    """Shards `model` in place: keeps this rank's attention heads, MLP slices and embedding rows."""
    config = model.config
    if config.num_key_value_heads % size:
        raise ValueError(f"{size} ranks do not divide {config.num_key_value_heads} key-value heads")

    def part(weight: Tensor, dim: int) -> Tensor:
        return weight.detach().tensor_split(size, dim)[rank].clone()

    def keep_part(linear: nn.Linear, dim: int) -> nn.Linear:
        linear.weight = nn.Parameter(part(linear.weight, dim))
        return linear

    model.model.embed_tokens = VocabularyPart(model.model.embed_tokens, rank, size, add_up)
    for layer in model.model.layers:
        name = "mlp" if hasattr(layer, "mlp") else "feed_forward"
        heads, block = layer.self_attn, getattr(layer, name)
        mlp = getattr(block, "shared_expert", block)
        for linear in (heads.q_proj, heads.k_proj, heads.v_proj, mlp.gate_proj, mlp.up_proj):
            keep_part(linear, 0)
        heads.o_proj = Summed(keep_part(heads.o_proj, 1), add_up)
        keep_part(mlp.down_proj, 1)
        if experts := getattr(block, "experts", None):
            halves = [part(half, 2) for half in experts.gate_up_proj.chunk(2, 2)]
            experts.gate_up_proj = nn.Parameter(torch.cat(halves, 2))
            experts.down_proj = nn.Parameter(part(experts.down_proj, 1))
        # One all-reduce serves the routed experts and the shared one.
        setattr(layer, name, Summed(block, add_up))
    config.num_attention_heads //= size
    config.num_key_value_heads //= size


def make_invariant(model: Any, group: Any = None) -> None:
    """Makes the logits of a Llama that `shard` has split independent of the number of ranks."""
    os.environ["ACCEL_ATTENTION_BACKEND"] = "invariant"
    model.set_attn_implementation("accel")
    mine = model.config.num_key_value_heads
    options = {"blocks": mine * torch.distributed.get_world_size(group), "group": group}

    def use(function: Any, linear: nn.Linear) -> nn.Linear:
        linear.forward = functools.partial(function, weight=linear.weight, **options)
        return linear

    def by_block(function: Any, x: Tensor) -> Tensor:
        # On the CPU, even an activation's bits depend on where in a tensor a value lies.
        return torch.cat([function(part.contiguous()) for part in x.chunk(mine, -1)], -1)

    for layer in model.model.layers:
        heads, mlp = layer.self_attn, layer.mlp.part
        for linear in (heads.q_proj, heads.k_proj, heads.v_proj, mlp.gate_proj, mlp.up_proj):
            use(column_parallel_linear, linear)
        # These sum over the ranks themselves.
        heads.o_proj, layer.mlp = use(row_parallel_linear, heads.o_proj.part), mlp
        use(row_parallel_linear, mlp.down_proj)
        mlp.act_fn.forward = functools.partial(by_block, mlp.act_fn.forward)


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


def random_llama_4(**changes: Any) -> Any:
    """Returns a narrow Llama 4, with the same random weights on every rank."""
    sizes = {"hidden_size": 192, "intermediate_size": 96, "num_hidden_layers": 4, "head_dim": 32}
    sizes |= {"num_attention_heads": 12, "num_key_value_heads": 6, "num_local_experts": 4}
    torch.manual_seed(0)
    config = Llama4TextConfig(**sizes | changes)
    return AutoModelForCausalLM.from_config(config, attn_implementation="accel")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("question", nargs="*", default=["Why is the sky blue?"])
    kinds = parser.add_mutually_exclusive_group()
    kinds.add_argument("--experts", action="store_true")
    kinds.add_argument("--invariant", action="store_true")
    options = parser.parse_args()
    ctx, tokenizer = accel.init(), AutoTokenizer.from_pretrained(MODEL)
    if options.experts:
        model = random_llama_4(vocab_size=len(tokenizer))
    else:
        model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    shard(model.eval(), ctx.rank, ctx.world_size)
    backend = accel.fusion.Backend()
    decode = torch.compile(model.to(ctx.device), backend=backend, fullgraph=True)
    if options.invariant:
        make_invariant(decode := model)
    prompt = tokenize(tokenizer, " ".join(options.question)).to(ctx.device)
    generate(model, decode, prompt, 2)  # warm-up, which triggers compilation
    start = time.perf_counter()
    answer = generate(model, decode, prompt, 32)
    if ctx.rank == 0:
        print(tokenizer.decode(answer))
        print(f"{len(answer) / (time.perf_counter() - start):.1f} tokens a second")
        for last in backend.report()[-1:]:
            print(f"{backend.matches['all_reduce_rms_norm']} rewrites, such as {last}")
    accel.shutdown()


if __name__ == "__main__":
    main()
