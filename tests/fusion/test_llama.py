"""transformers' Llama, split by the example and compiled with the fusions."""

import importlib
import os
import sys
from collections import Counter

import pytest
import torch

import accel
import accel.fusion
from support import patches
from support.accelerators import NCCL
from support.commands import ROOT
from support.fusion import quantize, torch_attention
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
@pytest.mark.parametrize("partitions", [False, True])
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


def use_float8(model):
    for parent in list(model.model.layers.modules()):
        for name, child in parent.named_children():
            if isinstance(child, torch.nn.Linear):
                setattr(parent, name, Float8Linear(child))


@pytest.mark.distributed([1, 2], fresh=True)
@on("shm", NCCL)
def test_every_float8_layers_attention_is_rewritten(rank):
    """One rank uses torch's attention, and two use accel's."""
    from transformers import AttentionInterface

    def attend(module, q, k, v, mask, scaling, **_):
        attention = accel.attention if size > 1 else torch_attention
        return attention(q, k, v, is_causal=q.shape[2] > 1, scale=scaling).transpose(1, 2), None

    AttentionInterface.register("without a mask", attend)
    size, device = torch.distributed.get_world_size(), torch.get_default_device()
    sizes = {"hidden_size": 128, "head_dim": 64, "num_key_value_heads": 2}
    model = random_llama(attn_implementation="without a mask", **sizes).bfloat16()
    for name, weight in model.named_parameters():
        if "o_proj" in name or "down_proj" in name:
            weight /= 64  # as in a trained model, so that errors do not grow from layer to layer
    tokens = torch.randint(101, (4, 8))
    right = model(tokens).logits.float()
    if size > 1:
        example().shard(model, rank, size)
    use_float8(model)
    model(tokens)
    unfused = model(tokens).logits
    torch.set_default_device(None)

    backend = accel.fusion.Backend()
    compiled = torch.compile(model, backend=backend, fullgraph=True)
    with patches.recording_triton_attention() as run:
        fused = compiled(tokens).logits
    distances = [float((logits - right).norm() / right.norm()) for logits in (fused, unfused)]
    print("distances", distances)
    assert distances[0] <= 1.1 * distances[1] < 0.2
    assert backend.matches == Counter(
        attention_quant=LAYERS, all_reduce_rms_norm=NORMS * (size > 1)
    )
    is_gpu = device.type != "cpu"
    assert run.call_count == LAYERS * is_gpu
    for found in backend.report():
        assert found.fused == [32] * (is_gpu or found.fusion != "attention_quant")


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
