"""transformers' Llama, split by the example and compiled with the fusions."""

import importlib
import os
import sys
from collections import Counter

import pytest
import torch

import accel
import accel.fusion
from support.accelerators import NCCL
from support.commands import ROOT
from support.fusion import quantize
from support.ranks import assert_ranks_agree, on

pytestmark = [pytest.mark.slow, pytest.mark.imports("transformers")]
IS_FULL = "TESTS_FULL" in os.environ
#: Compiling the 32 layers of Llama-3-8B takes minutes, and two layers have every pattern.
LAYERS = 32 if IS_FULL else 2
#: Each layer has two norms that follow an all-reduce, and the embedding has one.
NORMS = 2 * LAYERS + 1
QUESTIONS = (
    "Why is the sky blue?",
    "Write a haiku about winter.",
    "What is the capital of France, and what is it known for?",
    "Explain what a prime number is.",
)


def example():
    sys.path.insert(0, str(ROOT / "examples"))
    return importlib.import_module("tensor_parallel_llama")


def random_llama(**sizes):
    from transformers import LlamaConfig, LlamaForCausalLM

    torch.manual_seed(0)
    torch.set_grad_enabled(False)
    sizes |= {"vocab_size": 101, "intermediate_size": 96, "num_attention_heads": 4}
    model = LlamaForCausalLM(LlamaConfig(num_hidden_layers=LAYERS, use_cache=False, **sizes)).eval()
    for name, weight in model.named_parameters():
        weight.uniform_(0.5, 1.5) if "norm" in name else weight.normal_(0, 0.1)
    return model


@pytest.mark.distributed(2, fresh=True)
@on("shm", NCCL)
@pytest.mark.parametrize("partitions", [False, *[True] * IS_FULL])  # Llama 4 always has them
def test_every_all_reduce_and_norm_is_rewritten(rank, partitions):
    model = random_llama(hidden_size=64, head_dim=16)
    tokens = torch.tensor([[3], [50], [51], [100]])
    whole = model(tokens).logits
    example().shard(model, rank, 2)
    unfused = model(tokens).logits
    device = torch.get_default_device()
    torch.set_default_device(None)

    backend, options = accel.fusion.Backend(), {"graph_partition": partitions}
    options["triton.cudagraphs"] = device.type != "cpu"  # which is what partitions are for
    compiled = torch.compile(model, backend=backend, fullgraph=True, options=options)
    for _ in range(3):
        logits = compiled(tokens).logits.clone()
        for right in (unfused, whole):
            assert (logits - right).norm() < 1e-4 * right.norm()
    assert backend.matches == {"all_reduce_rms_norm": NORMS}
    assert [(found.fused, found.fell_back) for found in backend.report()] == [([4], [])] * NORMS


class Float8Linear(torch.nn.Module):
    """A linear layer with static scales. Its first, unquantised call sets the input scale."""

    def __init__(self, wide):
        super().__init__()
        self.wide, self.input_scale = wide, None
        self.weight_scale = wide.weight.abs().max().float() / 448
        self.weight = quantize(wide.weight, self.weight_scale)

    def forward(self, x):
        if self.input_scale is None:
            self.input_scale = x.abs().max().float() / 448
            return self.wide(x)
        rows = quantize(x.view(-1, x.shape[-1]), self.input_scale)
        scales = self.input_scale, self.weight_scale
        return torch._scaled_mm(rows, self.weight.t(), *scales, out_dtype=x.dtype).view(
            *x.shape[:-1], -1
        )


def use_float8(model, kind=Float8Linear):
    for parent in list(model.model.layers.modules()):
        for name, child in parent.named_children():
            if type(child) is torch.nn.Linear:
                setattr(parent, name, kind(child))


@pytest.mark.distributed([1, 2], fresh=True)
@on("shm", NCCL)
def test_every_float8_layers_attention_is_rewritten(rank):
    """One rank uses the model's own attention, with padding. Two use accel's, without a mask."""
    from transformers import AttentionInterface

    def attend(module, q, k, v, mask, scaling, **_):
        return accel.attention(q, k, v, is_causal=True, scale=scaling).transpose(1, 2), None

    AttentionInterface.register("without a mask", attend)
    size, device = torch.distributed.get_world_size(), torch.get_default_device()
    sizes = {"hidden_size": 128, "head_dim": 64, "num_key_value_heads": 2}
    name = "without a mask" if size > 1 else "sdpa"
    model = random_llama(attn_implementation=name, **sizes).bfloat16()
    for name, weight in model.named_parameters():
        if "o_proj" in name or "down_proj" in name:
            weight /= 64  # as in a trained model, so that errors do not grow from layer to layer
    tokens = torch.randint(101, (4, 8))
    padding = torch.arange(8) >= torch.arange(4)[:, None]
    right = model(tokens, padding).logits.float()
    if size > 1:
        example().shard(model, rank, size)
    use_float8(model)
    model(tokens, padding)
    unfused = model(tokens, padding).logits
    torch.set_default_device(None)

    backend = accel.fusion.Backend()
    compiled = torch.compile(model, backend=backend, fullgraph=True)
    fused = compiled(tokens, padding).logits
    distances = [float((logits - right).norm() / right.norm()) for logits in (fused, unfused)]
    print("distances", distances)
    assert distances[0] <= 1.1 * distances[1] < 0.2
    assert backend.matches == Counter(
        attention_quant=LAYERS, all_reduce_rms_norm=NORMS * (size > 1)
    )
    has_kernel = device.type != "cpu"
    for found in backend.report():
        assert found.fused == [32] * (has_kernel or found.fusion != "attention_quant")


class Nvfp4Linear(Float8Linear):
    """The same with NVFP4 inputs. Only Blackwell multiplies those, so this decodes them."""

    def forward(self, x):
        if self.input_scale is None:
            self.input_scale = x.abs().max().float() / 2688
            return self.wide(x)
        pair = accel.fusion.quantize_nvfp4(x.view(-1, x.shape[-1]), self.input_scale)
        rows = accel.fusion.dequantize_nvfp4(*pair, self.input_scale, x.dtype)
        return self.wide(rows).view(*x.shape[:-1], -1)


def float8_cache(model):
    """Returns an empty cache that stores float8, and gives each layer its scales."""
    from transformers import DynamicCache

    class Float8Cache(DynamicCache):
        def update(self, keys, values, *others, **options):
            return super().update(quantize(keys, 0.02), quantize(values, 0.01), *others, **options)

    for layer in model.model.layers:
        layer.self_attn.k_scale, layer.self_attn.v_scale = 0.02, 0.01
    return Float8Cache()


@pytest.mark.distributed(2, fresh=True, timeout=3000)
@on("shm", NCCL)
@pytest.mark.parametrize(
    ("linear", "partitions"),
    [
        (Float8Linear, True),
        *[(Float8Linear, False), (Nvfp4Linear, True), (Nvfp4Linear, False)] * IS_FULL,
    ],
)
def test_llama_4_with_experts_and_a_float8_cache(rank, linear, partitions):
    layers = 48 if IS_FULL else 1
    torch.set_grad_enabled(False)
    sizes = {"vocab_size": 101, "hidden_size": 64, "intermediate_size": 64, "num_local_experts": 2}
    sizes |= {"num_attention_heads": 4, "num_key_value_heads": 2, "num_hidden_layers": layers}
    model = example().random_llama_4(**sizes).eval()
    tokens = torch.randint(101, (2, 8))
    padding = torch.arange(8) >= torch.arange(2)[:, None]

    def logits(model):
        return model(tokens, padding, None, float8_cache(whole), use_cache=True).logits.float()

    whole = model
    right = logits(model)
    example().shard(model, rank, 2)
    assert (logits(model) - right).norm() < 0.01 * right.norm()
    use_float8(model.bfloat16(), linear)
    logits(model)
    unfused = logits(model)
    torch.set_default_device(None)

    backend, options = accel.fusion.Backend(), {"graph_partition": partitions}
    options["triton.cudagraphs"] = tokens.device.type != "cpu"
    fused = logits(torch.compile(model, backend=backend, fullgraph=True, options=options))
    distances = [float((found - right).norm() / right.norm()) for found in (fused, unfused)]
    print("distances", distances)
    assert distances[0] <= 1.25 * distances[1] < 0.5
    assert backend.matches == {"attention_quant": layers, "all_reduce_rms_norm": 2 * layers + 1}


@pytest.mark.skipif(not IS_FULL, reason="downloads a model; set TESTS_FULL=1")
@pytest.mark.distributed(3, fresh=True)
@on("shm")
def test_smollm2_on_three_ranks_says_what_it_says_on_one(rank):
    from transformers import AutoModelForCausalLM, AutoTokenizer

    ours = example()
    tokenizer = AutoTokenizer.from_pretrained(ours.MODEL)
    model = AutoModelForCausalLM.from_pretrained(ours.MODEL, dtype=torch.float32).eval()
    prompts = [ours.tokenize(tokenizer, question) for question in QUESTIONS]
    greedy = {"do_sample": False, "max_new_tokens": 32, "eos_token_id": None}
    right = [
        model.generate(prompt, attention_mask=torch.ones_like(prompt), **greedy)[0, -32:].tolist()
        for prompt in prompts[rank::3]
    ]

    ours.shard(model, rank, 3)
    backend = accel.fusion.Backend()
    decode = torch.compile(model, backend=backend, fullgraph=True)
    found = [ours.generate(model, decode, prompt, 32) for prompt in prompts]
    assert found[rank::3] == right
    assert_ranks_agree(found)
    assert [rewrite.fused for rewrite in backend.report()] == [[1]] * 61
