"""transformers' Llama, split by the example and compiled with the fusions. These take minutes."""

import importlib.util
import os
import sys

import pytest
import torch

import accel
import accel.fusion
from accelerators import NCCL
from commands import ROOT
from ranks import assert_ranks_agree, on

pytestmark = pytest.mark.skipif(
    not importlib.util.find_spec("transformers"), reason="needs transformers"
)
QUESTIONS = (
    "Why is the sky blue?",
    "Write a haiku about winter.",
    "What is the capital of France, and what is it known for?",
    "Explain what a prime number is.",
)


def example():
    sys.path.insert(0, str(ROOT / "examples"))
    return importlib.import_module("tensor_parallel_llama")


@pytest.mark.distributed(2, fresh=True)
@on("shm", NCCL)
@pytest.mark.parametrize("partitions", [False, True])
def test_thirty_two_layers_get_sixty_five_rewrites(rank, partitions):
    from transformers import LlamaConfig, LlamaForCausalLM

    torch.manual_seed(0)
    torch.set_grad_enabled(False)
    sizes = {"vocab_size": 101, "hidden_size": 64, "intermediate_size": 96, "head_dim": 16}
    config = LlamaConfig(num_hidden_layers=32, num_attention_heads=4, use_cache=False, **sizes)
    model, tokens = LlamaForCausalLM(config).eval(), torch.tensor([[3], [50], [51], [100]])
    for name, weight in model.named_parameters():
        weight.uniform_(0.5, 1.5) if "norm" in name else weight.normal_(0, 0.1)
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
    assert backend.matches == {"all_reduce_rms_norm": 65}
    assert [(found.fused, found.fell_back) for found in backend.report()] == [([4], [])] * 65


@pytest.mark.skipif("TESTS_DOWNLOAD" not in os.environ, reason="set TESTS_DOWNLOAD=1 for the model")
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
