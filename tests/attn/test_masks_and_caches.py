"""Tests attention with masks, float8 keys and values, NaN, torch.func and transformers."""

import itertools
import math
import os
import re
import sys
import types
from unittest import mock

import pytest
import torch
from torch.autograd import forward_ad
from torch.nn.attention.bias import causal_lower_right, causal_upper_left

import accel
from accel.attn import calls, choice
from accel.backends.gpu.attention import libraries, torch_kernels
from accel.backends.rocm import aiter
from accel.platforms.attention import AttentionCall
from accel.tensors import dtypes
from support.accelerators import NCCL
from support.attention import assert_near, diagonal, formula, hiding
from support.commands import run
from support.ranks import on
from support.tensors import attention_operands, draw, here

FP8 = torch.float8_e4m3fn


def declines(backend, *tensors, **options):
    """Returns whether one of a GPU's specialised kernels refuses the call for its dtypes."""
    try:
        accel.select_attention_backend(*tensors, backend=backend, **options)
    except accel.PlatformError as error:
        reason = str(error)
    else:
        return False
    assert re.search("q's dtype|take.* (torch.float32|only float16)|convert|not installed", reason)
    return True


def masks_for(batch, heads, length, keys, dtype):
    """Yields each way to write a mask, with the values that it adds to the scores."""
    shapes = (keys,), (length, keys), (batch, 1, 1, keys), (heads, length, keys), (length, 1)
    for seed, shape in enumerate([*shapes, (batch, heads, length, keys)]):
        (values,) = draw(seed, shape)
        yield here(values > 0), hiding(values > 0)
        values = values.masked_fill(values < -1, -math.inf).to(dtype)
        yield here(values), values.double()
    yield here(values.float()), values.double()
    yield here(values.mT.contiguous()).mT, values.double()
    yield causal_upper_left(length, keys), hiding(diagonal(length, keys, 0))
    yield causal_lower_right(length, keys), hiding(diagonal(length, keys, keys - length))


@pytest.mark.distributed(1)
@on("shm", "npu-double", NCCL)
@pytest.mark.filterwarnings("ignore:Lower right causal bias")
def test_every_kind_of_mask_on_every_backend_that_takes_one(rank):
    backends = [
        b.name for b in accel.current_platform().attention_backends() if "mask" in b.features
    ]
    shapes = (2, 4, 2, 5, 19, 64), (3, 2, 2, 1, 130, 32), (1, 2, 1, 9, 4, 16), (1, 2, 2, 7, 7, 16)
    for shape, dtype in itertools.product(shapes, (torch.bfloat16, torch.float32)):
        q, k, v = attention_operands(shape, dtype)
        with torch.device("cpu"):
            cases = list(masks_for(*shape[:2], *shape[3:5], dtype))
        for (mask, added), backend in itertools.product(cases, [None, *backends]):
            mask = mask if hasattr(mask, "variant") else mask.to(q.device)
            if declines(backend, q, k, v, attn_mask=mask):
                continue
            found = accel.attention(q, k, v, attn_mask=mask, backend=backend)
            assert (found.dtype, found.transpose(1, 2).is_contiguous()) == (dtype, True)
            assert_near(found, formula(q, k, v, added))


@pytest.mark.distributed(1)
@on("shm", "npu-double", NCCL)
def test_float8_keys_and_values_are_multiplied_by_their_scales(rank):
    q, k, v = attention_operands((2, 4, 2, 3, 70, 64), torch.bfloat16)
    listed = accel.current_platform().attention_backends()
    # FlashInfer compiles for half a minute for each kind of call, and has a test of its own.
    able = [b for b in listed if "float8_cache" in b.features and b.name != "flashinfer"]
    for dtype, backend in itertools.product(dtypes.FLOAT8, [None, *(b.name for b in able)]):
        keys, values = (k.cpu().float() * 32).to(dtype), (v.cpu().float() * 8).to(dtype)
        stored = [t.view(torch.uint8).to(q.device).view(dtype) for t in (keys, values)]
        scales = {"k_scale": 1 / 32, "v_scale": torch.full((1,), 1 / 8)}
        if declines(backend, q, *stored, **scales):
            continue
        found = accel.attention(q, *stored, backend=backend, **scales)
        assert_near(found, formula(q, keys.double() / 32, values.double() / 8))
        found = accel.attention(q, k, stored[1], v_scale=0.25, backend=backend)
        assert_near(found / 2, formula(q, k, values.double() / 8))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64])
@pytest.mark.parametrize("keys", [1, 3, 8, 15, 16, 17, 40])
def test_nan_reaches_just_the_rows_that_it_should(keys, dtype):
    for is_causal, (operand, token) in itertools.product((False, True), ((0, 2), (1, 0), (3, 2))):
        given = [
            *attention_operands((1, 2, 1, 4, keys, 32), dtype),
            torch.zeros(1, 1, 4, keys, dtype=dtype),
        ]
        given[operand][0, 0, token, 0] = math.nan
        if is_causal and operand == 3:
            continue
        mask = {"attn_mask": given[3]} if operand == 3 else {"is_causal": is_causal}
        added = hiding(diagonal(4, keys, 0)) if is_causal else given[3]
        found = accel.attention(*given[:3], **mask)
        assert torch.equal(found.isnan(), formula(*given[:3], added).isnan())


@pytest.mark.distributed(1)
@on("shm", NCCL)
def test_zeros_stay_zeros_under_a_scale_of_zero(rank):
    for dtype in (torch.bfloat16, torch.float32):
        zeros, scale = torch.zeros(1, 2, 3, 64, dtype=dtype), torch.zeros(())
        found = accel.attention(zeros, zeros, zeros, output_scale=scale)
        normed, _ = accel.fusion.all_reduce_rms_norm(zeros, zeros[0, 0, 0] + 1, 1e-5, scale=scale)
        assert [t.view(torch.uint8).any().item() for t in (found, normed)] == [False, False]


@pytest.mark.distributed(1)
@on("shm", NCCL)
def test_torch_func_and_the_gradient_of_a_mask(rank):
    q, k, v = attention_operands((2, 4, 2, 5, 20, 16), torch.float32)
    bias = here(draw(3, (5, 20))[0])

    def loss(attend):
        return lambda q, bias: attend(q, k, v, bias).square().sum()

    ours = loss(lambda q, k, v, bias: accel.attention(q, k, v, attn_mask=bias))
    tracked = [t.clone().requires_grad_() for t in (q, bias)]
    right = torch.autograd.grad(
        loss(lambda *given: formula(*given[:3], given[3].cpu()))(*tracked), tracked
    )
    for found in (
        torch.func.grad(ours, (0, 1))(q, bias),
        torch.autograd.grad(ours(*tracked), tracked),
    ):
        torch.testing.assert_close(found, right, rtol=1e-3, atol=1e-4)
    batched = torch.func.vmap(lambda q: accel.attention(q, k, v))(torch.stack([q, -q]))
    assert_near(batched[1], formula(-q, k, v))
    with pytest.raises(TypeError, match=r"only wraps its values for torch\.func"):
        torch.func.grad(lambda x: accel.all_reduce(x).sum())(q)


def test_float64_takes_a_float32_mask():
    q, k, v = attention_operands((1, 2, 2, 5, 20, 16), torch.float64)
    bias = draw(3, (5, 20))[0].float()
    assert_near(accel.attention(q, k, v, attn_mask=bias), formula(q, k, v, bias))


def test_an_expanded_mask_is_not_copied_for_each_head():
    q, keeps = torch.zeros(2, 8, 16, 16), draw(3, (2, 1, 1, 16))[0] > 0
    call = AttentionCall(q, q, q, False, 1.0, None, q.dtype, False, keeps.expand(q.shape))
    bias = torch_kernels._bias(call)
    assert torch.equal(bias, hiding(keeps).expand(q.shape))
    assert bias.untyped_storage().nbytes() == 4 * keeps.numel()


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::UserWarning", "ignore::DeprecationWarning")
def test_tangents_and_gradients_of_torch_func_are_right_when_compiled():
    q, k, v = attention_operands((1, 2, 2, 5, 20, 16), torch.float64)

    def derivatives(attend, q):
        with forward_ad.dual_level():
            dual = forward_ad.unpack_dual(attend(forward_ad.make_dual(q, q), k, v)).tangent
        tangent = torch.func.jvp(lambda q: attend(q, k, v), (q,), (q,))[1]
        return dual, tangent, torch.func.grad(lambda q: attend(q, k, v).sum())(q)

    for run_it in (derivatives, torch.compile(derivatives, backend="aot_eager")):
        torch.testing.assert_close(run_it(accel.attention, q), derivatives(formula, q))


@pytest.mark.slow
@pytest.mark.parametrize("needs_gradient", [False, True])
def test_they_compile_into_one_graph(needs_gradient):
    q, k, v = attention_operands((2, 4, 2, 5, 20, 32), torch.float32)
    stored, keeps = (k * 8).to(FP8), draw(1, (2, 1, 1, 20))[0] > 0

    def three(q, bias):
        nvfp4 = {"output_scale": 0.01, "out_dtype": torch.float4_e2m1fn_x2}
        return (
            accel.attention(q, stored, v, attn_mask=keeps, k_scale=1 / 8),
            accel.attention(q, k, v, attn_mask=bias),
            accel.fusion.dequantize_nvfp4(*accel.attention(q, k, v, **nvfp4), 0.01),
        )

    given = q.requires_grad_(needs_gradient), causal_lower_right(5, 20)
    torch.compiler.reset()
    torch.testing.assert_close(
        torch.compile(three, backend="aot_eager", fullgraph=True)(*given), three(*given)
    )


BAD_CALLS = {
    "attn_mask must be a tensor": {"attn_mask": [True]},
    "not torch.int64 on cpu": {"attn_mask": torch.ones(3, 5, dtype=torch.int64)},
    r"must broadcast to .* it is torch.Size\(\[5, 3\]\)": {"attn_mask": torch.ones(5, 3)},
    "attn_mask or is_causal=True, not both": {"attn_mask": torch.ones(5), "is_causal": True},
    "is for 3 queries and 4 keys, not for 3 and 5": {"attn_mask": causal_lower_right(3, 4)},
    "pass k_scale if, and only if, k is float8": {"k": torch.ones(1, 2, 5, 8).to(FP8)},
    "pass v_scale if, and only if, v is float8": {"v_scale": 1.0},
    "k_scale must be positive": {"k": torch.ones(1, 2, 5, 8).to(FP8), "k_scale": -1},
    "multiple of 16, not 8": {"output_scale": 1, "out_dtype": torch.float4_e2m1fn_x2},
}


@pytest.mark.parametrize("message", BAD_CALLS)
def test_bad_calls_say_why_also_when_compiled(message):
    good = {"q": torch.ones(1, 4, 3, 8), "k": torch.ones(1, 2, 5, 8), "v": torch.ones(1, 2, 5, 8)}
    torch.compiler.reset()
    for function in (accel.attention, torch.compile(accel.attention, backend="eager")):
        with pytest.raises((TypeError, ValueError), match=message):
            function(**good | BAD_CALLS[message])


class Released(accel.AttentionBackend):
    """A vendor's backend that knows only the released interface."""

    name = "released"

    def run(self, call):
        return torch.zeros_like(call.q)


@pytest.mark.usefixtures("_no_attention_backends_registered")
def test_a_backend_is_offered_only_the_features_that_it_lists():
    accel.register_attention_backend("cpu", backend := Released())
    q, k, v = attention_operands((1, 2, 2, 3, 5, 16), torch.float32)
    for feature, reason, given in (
        ("mask", "it takes no mask", {"k": k, "attn_mask": torch.ones(5)}),
        ("float8_cache", "it takes no float8 keys or values", {"k": k.to(FP8), "k_scale": 1}),
    ):
        assert accel.select_attention_backend(q, v=v, **given).declined == {"released": reason}
        with pytest.raises(accel.PlatformError, match=reason):
            accel.attention(q, v=v, backend="released", **given)
        backend.features = {feature}
        assert not accel.attention(q, v=v, **given).any()


@pytest.mark.usefixtures("_no_attention_backends_registered")
def test_a_plugin_may_take_the_name_aiter():
    accel.register_attention_backend("rocm", mine := type("Mine", (Released,), {"name": "aiter"})())
    listed = choice.backends_of(accel.get_platform("rocm"))
    assert [backend for backend in listed if backend.name == "aiter"] == [mine]


def flash_attn_func(q, k, v, dropout_p=0.0, softmax_scale=None, causal=False):
    """Stands in for AITER's function, as aiter/ops/mha.py describes it."""
    assert (q.is_contiguous(), torch.is_grad_enabled()) == (True, False)
    length, keys = q.shape[1], k.shape[1]
    added = hiding(diagonal(length, keys, keys - length)) if causal else 0
    scaled = q.double() * softmax_scale * math.sqrt(q.shape[3])
    return formula(*(t.transpose(1, 2) for t in (scaled, k, v)), added).transpose(1, 2).to(q.dtype)


@pytest.mark.usefixtures("_no_attention_backends_registered")
def test_aiter_is_used_if_installed_and_its_mask_is_made_accels(monkeypatch):
    for name in ("_is_installed", "_load"):
        monkeypatch.setattr(libraries, name, getattr(libraries, name).__wrapped__)
    backend = aiter.AiterAttention(mock.Mock(get_device_architecture=lambda device: "gfx942"))
    accel.register_attention_backend("cpu", backend)
    q, k, v = attention_operands((2, 4, 2, 5, 9, 64), torch.bfloat16)
    assert accel.select_attention_backend(q, k, v).declined == {"aiter": "AITER is not installed"}
    monkeypatch.setattr(libraries, "_is_installed", lambda name: True)
    monkeypatch.setitem(sys.modules, "aiter", module := types.ModuleType("aiter"))
    assert "cannot be loaded" in accel.select_attention_backend(q, k, v).declined["aiter"]

    module.flash_attn_func = flash_attn_func
    assert_near(accel.attention(q, k, v, backend="aiter"), formula(q, k, v))
    found = accel.attention(q, k, v, is_causal=True, backend="aiter")
    assert_near(found, formula(q, k, v, hiding(diagonal(5, 9, 0))))
    short = q, k[:, :, :3], v[:, :, :3]
    assert accel.select_attention_backend(*short, is_causal=True).backend == "flash"


def generates_what_sdpa_does(load, tokens, padding):
    found = {}
    for name, cache in itertools.product(("sdpa", "accel"), ("dynamic", "static")):
        options = {"do_sample": False, "max_new_tokens": 12, "cache_implementation": cache}
        with mock.patch.object(calls, "perform", wraps=calls.perform) as spy:
            made = load(name).generate(tokens, attention_mask=padding, pad_token_id=0, **options)
        assert spy.called == (name == "accel")
        found[name, cache] = made.tolist()
    assert list(found.values()) == [found["sdpa", "dynamic"]] * 4


@pytest.mark.slow
@pytest.mark.imports("transformers")
@pytest.mark.distributed(1, fresh=True)
@on("shm", NCCL)
def test_transformers_generates_with_padding_and_caches(rank):
    from transformers import (
        AutoModelForCausalLM,
        BloomConfig,
        FalconConfig,
        Gemma2Config,
        LlamaConfig,
    )

    sizes = {"vocab_size": 99, "hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 2}
    sizes |= {"num_attention_heads": 4, "num_key_value_heads": 2, "initializer_range": 0.3}

    def load(name, config=LlamaConfig):
        torch.manual_seed(0)
        model = AutoModelForCausalLM.from_config(config(**sizes), attn_implementation=name).eval()
        model.generation_config.disable_compile = True
        return model

    tokens = torch.tensor([[0, 0, 0, 5, 6], [7, 8, 9, 10, 11]])
    generates_what_sdpa_does(load, tokens, tokens != 0)
    generates_what_sdpa_does(load, tokens[1:], tokens[1:] != 0)
    with pytest.raises(ValueError, match="lacks a cap on the scores"):
        load("accel", Gemma2Config)(tokens)
    with pytest.raises(ValueError, match="lacks sparse attention"):
        load("accel")(tokens, indices=tokens)
    for config in (BloomConfig, FalconConfig):
        with pytest.raises(ValueError, match="cannot use accel's attention"):
            load("accel", config)


@pytest.mark.slow
@pytest.mark.imports("transformers")
def test_the_name_works_if_transformers_is_imported_first():
    program = (
        "from transformers import AttentionInterface as I; import accel; print('accel' in I())"
    )
    assert run(sys.executable, "-c", program).stdout == "True\n"


@pytest.mark.skipif("TESTS_FULL" not in os.environ, reason="downloads a model; set TESTS_FULL=1")
def test_smollm2_says_what_it_says_with_sdpa():
    from transformers import AutoModelForCausalLM, AutoTokenizer

    model = "HuggingFaceTB/SmolLM2-135M-Instruct"
    tokenizer = AutoTokenizer.from_pretrained(model, padding_side="left")
    prompts = ["The sky is blue because", "One", "A prime number is a whole number that has"]
    batch = tokenizer(prompts, padding=True, return_tensors="pt")

    def load(name):
        return AutoModelForCausalLM.from_pretrained(
            model, dtype=torch.float32, attn_implementation=name
        )

    generates_what_sdpa_does(load, batch.input_ids, batch.attention_mask)
