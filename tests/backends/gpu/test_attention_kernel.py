"""Tests the Triton attention kernel's masks, float8 caches, splits and NVFP4, and FlashInfer."""

import itertools
import math

import pytest
import torch

import accel
from accel.tensors import nvfp4
from support.accelerators import NCCL, needs_gpu, needs_triton
from support.attention import assert_near, diagonal, formula, hiding
from support.ranks import on
from support.tensors import attention_operands, draw, here

pytestmark = [pytest.mark.slow, needs_triton]

FP8 = torch.float8_e4m3fn
#: The first is computed whole. The keys of the others are split, and the last has a part of a tile.
SHAPES = (2, 4, 2, 3, 70, 32), (1, 4, 1, 1, 1100, 128), (1, 2, 1, 9, 577, 16)


def attend(*tensors, **options):
    return accel.attention(*tensors, backend="triton", **options)


def narrowed(values, factor):
    """Returns `values` as float8, with its scale and the float64 values that it stands for."""
    narrow = (values.cpu().float() * factor).to(FP8)
    return here(narrow), here(torch.tensor(1 / factor)), narrow.double() / factor


@pytest.mark.distributed(1, init=False)
@on(None, NCCL)
@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_masks(started, shape):
    batch, heads, _, length, keys, _ = shape
    q, k, v = attention_operands(shape, torch.bfloat16)
    (noise,) = draw(1, (batch, heads, length, keys))
    padded = (torch.arange(keys, device="cpu") > keys * 3 // 4).expand(batch, 1, 1, keys)
    keeps = noise > 0
    keeps[0, 0] = False
    for mask in (padded, keeps):
        assert_near(attend(q, k, v, attn_mask=here(mask)), formula(q, k, v, hiding(mask)))
    # transformers hides a key with the lowest finite value, so a hidden row gets the mean of v.
    for added in (
        noise.bfloat16().masked_fill(~keeps, torch.finfo(q.dtype).min),
        noise + hiding(keeps),
    ):
        mask = here(added.mT.contiguous()).mT
        assert_near(attend(q, k, v, attn_mask=mask), formula(q, k, v, added.double()))
    k[0, 0, keys // 2, 0] = math.nan
    share = heads // k.shape[1]
    assert attend(q, k, v).isnan().all(-1).nonzero().tolist() == [
        [0, head, token] for head in range(share) for token in range(length)
    ]


@pytest.mark.distributed(1, init=False)
@on(None, NCCL)
@pytest.mark.parametrize("shape", SHAPES[:2], ids=str)
def test_a_float8_cache(started, shape):
    q, k, v = attention_operands(shape, torch.bfloat16)
    (keys, k_scale, k), (values, v_scale, v) = narrowed(k, 32), narrowed(v, 8)
    # These queries would overflow and underflow in float16.
    for size in (1, 2.0**40, 2.0**-40):
        found = attend(q * size, keys, values, k_scale=k_scale / size, v_scale=v_scale)
        assert_near(found, formula(q, k, v))
    assert_near(attend(q * 0, keys, values, k_scale=1, v_scale=v_scale), formula(q * 0, k, v))
    assert_near(attend(q.half(), keys, here(v, torch.half), k_scale=k_scale), formula(q, k, v))
    assert_near(attend(q, here(k, q.dtype), values, v_scale=v_scale), formula(q, k, v))


def raw(pair):
    return [part.view(torch.uint8).cpu().tolist() for part in pair]


def hard_rows(width):
    """Returns rows with ties, zeros of both signs, values that are not finite, and any size."""
    middles = torch.tensor([0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5, 6], device="cpu")
    row = torch.cat([middles, -middles]).repeat(width // 16)
    noise, sizes = draw(0, (12, width), (12, 1))
    rows = torch.stack([row, row * 2**-6, row * 448, row * 0, row * 8.5, row * 9.5, row, row])
    rows[-1, 3], rows[-2, 3] = math.nan, -math.inf
    return torch.cat([rows, noise * (4 * sizes).exp()])


@pytest.mark.distributed(1, init=False)
@on(None, NCCL)
def test_the_kernels_give_the_bytes_of_nvfp4_in_plain_torch(started):
    rows = hard_rows(32)
    for dtype, scale in itertools.product((torch.bfloat16, torch.float32), (1.0, 0.003, 0.0)):
        values, scale = rows.to(dtype), torch.tensor(scale, device="cpu")
        found = accel.fusion.quantize_nvfp4(here(values), here(scale))
        assert raw(found) == raw(nvfp4.encode(values, scale))
    cases = [attention_operands(shape, torch.bfloat16) for shape in SHAPES]
    # With one key, attention returns v.
    v = here(rows, torch.bfloat16).view(1, -1, 1, 32)
    for tensors, scale in zip(
        [*cases, (torch.ones_like(v),) * 2 + (v,)], (0.001,) * 3 + (1,), strict=True
    ):
        right = nvfp4.encode(attend(*tensors).cpu(), torch.tensor(float(scale), device="cpu"))
        assert raw(attend(*tensors, output_scale=scale, out_dtype=nvfp4.DTYPE)) == raw(right)


@pytest.mark.distributed(2, init=False)
@on(None, NCCL)
def test_the_fused_norm_writes_nvfp4(started, rank):
    backend = accel.fusion.all_reduce_rms_norm
    for dtype, shape in ((torch.bfloat16, (2, 208)), (torch.float32, (3, 48))):
        x, weight = (here(t, dtype) for t in draw(rank, shape, shape[1:]))
        weight[:16], weight[20] = 0, math.nan
        normed, total = backend(x, weight, 1e-5)
        right = nvfp4.encode(normed.cpu(), torch.tensor(0.01, device="cpu"))
        for _ in range(2):  # the second is prepared
            with pytest.MonkeyPatch.context() as patch:
                patch.delattr("accel.platforms.fp8.encode_nvfp4")
                pair, again = backend(x, weight, 1e-5, scale=0.01, out_dtype=nvfp4.DTYPE)
            assert (raw(pair), torch.equal(again, total)) == (raw(right), True)


@needs_gpu
@pytest.mark.distributed(1)
@on("nccl")
def test_long_contexts_and_long_masked_prompts(rank):
    for shape in ((1, 32, 8, 1, 32768, 128), (40, 8, 8, 1, 2001, 64), (2, 8, 2, 700, 900, 128)):
        q, k, v = attention_operands(shape, torch.bfloat16)
        length, keys = shape[3:5]
        # The padding hides whole tiles of keys, and in the prompt all the keys of some queries.
        keeps = diagonal(length, keys, keys - length) & (torch.arange(keys, device="cpu") > 400)
        chosen = accel.select_attention_backend(q, k, v, attn_mask=here(keeps)).backend
        assert chosen == ("triton" if length == 1 else "cudnn")
        found = accel.attention(q * 4, k, v, attn_mask=here(keeps))
        assert_near(found, formula(q * 4, k, v, hiding(keeps)))
    lowest = hiding(keeps).clamp(min=torch.finfo(q.dtype).min)
    for mask in (here(lowest, q.dtype), here(lowest)):
        found, sees = accel.attention(q, k, v, attn_mask=mask), keeps.any(1)
        assert found.isfinite().all()
        assert_near(found.cpu()[:, :, sees], formula(q, k, v, lowest.double())[:, :, sees])
    assert accel.select_attention_backend(q, k, v, attn_mask=mask).backend == "triton"

    (keys, k_scale, _), (values, v_scale, _) = narrowed(k, 32), narrowed(v, 8)
    keys.view(torch.uint8)[0, 1, 5, 3] = 0x7F
    found = accel.attention(q[:, :, :1], keys, values, k_scale=k_scale, v_scale=v_scale)
    assert found.isnan().any(-1).nonzero().tolist() == [[0, head, 0] for head in range(4, 8)]


@needs_gpu
@pytest.mark.imports("flashinfer")
@pytest.mark.distributed(1, timeout=600)
@on("nccl")
def test_flashinfer_and_its_mask_made_accels(rank):
    for shape in ((1, 8, 2, 1, 5000, 128), (2, 4, 2, 37, 90, 128), (1, 2, 2, 130, 130, 128)):
        q, k, v = attention_operands(shape, torch.bfloat16)
        (keys, k_scale, k8), (values, v_scale, v8) = narrowed(k, 32), narrowed(v, 8)
        for is_causal in (False, True):
            added = hiding(diagonal(*shape[3:5], 0)) if is_causal else 0
            options = {"backend": "flashinfer", "is_causal": is_causal}
            assert_near(accel.attention(q, k, v, **options), formula(q, k, v, added))
            found = accel.attention(q, keys, values, k_scale=k_scale, v_scale=v_scale, **options)
            assert_near(found, formula(q, k8, v8, added))
