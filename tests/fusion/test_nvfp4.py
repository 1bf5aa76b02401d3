"""Tests NVFP4 against torchao's bytes and the format's definition, alone and as an output."""

import math

import pytest
import torch

import accel
from accel.fusion import all_reduce_rms_norm, dequantize_nvfp4, quantize_nvfp4
from accel.tensors import dtypes, minifloat
from support.accelerators import NCCL
from support.commands import require_module
from support.ranks import on
from support.tensors import attention_operands, draw, here

FP4, FP8 = torch.float4_e2m1fn_x2, torch.float8_e4m3fn
VALUES = [0, 0.5, 1, 1.5, 2, 3, 4, 6]


def raw(pair):
    return [part.view(torch.uint8).cpu().tolist() for part in pair]


def ties():
    """Returns rows whose block scales are exact, so that values and scales fall on midpoints."""
    middles = torch.tensor([0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5, 6], device="cpu")
    row = torch.cat([middles, -middles])
    nudged = [row.nextafter(torch.full_like(row, end)).clamp(-6, 6) for end in (-9, 9)]
    scales = [row * (8 + sixteenths / 2) for sixteenths in range(16)]
    return torch.stack([row, *nudged, row * 2**-6, row * 448, row * 0, *scales])


@pytest.mark.imports("torchao")
@pytest.mark.distributed(1)
@on("shm", "npu-double", NCCL)
def test_the_bytes_are_torchaos(rank):
    theirs = require_module("torchao.prototype.mx_formats.nvfp4_tensor")
    noise, sizes = draw(0, (200, 160), (200, 1))
    spread = noise * (4 * sizes).exp()
    cases = [(ties(), 1.0), (noise, 0.003), (spread, spread.abs().max() / 2688), (spread, 0.7)]
    for wide, scale in [*cases, *((x.bfloat16(), scale) for x, scale in cases)]:
        with torch.device("cpu"):
            scales, packed = theirs.nvfp4_quantize(wide, 16, torch.as_tensor(scale))
            blocked = theirs.to_blocked(scales.view(torch.uint8))
        found = quantize_nvfp4(here(wide), float(scale))
        assert [part.dtype for part in found] == [FP4, FP8]
        assert raw(found) == raw([packed, scales])
        swizzled = quantize_nvfp4(here(wide), float(scale), swizzle=True)
        assert raw([swizzled[1].view(torch.uint8).flatten()]) == raw([blocked])
        for given in (swizzled[1], swizzled[1].view(-1)):
            back = dequantize_nvfp4(swizzled[0], given, float(scale), swizzle=True)
            assert torch.equal(back.cpu(), dequantize_nvfp4(*found, float(scale)).cpu())


def test_every_code_decodes_to_its_value():
    codes = torch.arange(256, dtype=torch.uint8)
    for dtype in dtypes.FLOAT8:
        found, right = minifloat.decode_float8(codes, dtype), codes.view(dtype).float()
        torch.testing.assert_close(found, right, rtol=0, atol=0, equal_nan=True)
    signed = [*VALUES, *(-value for value in VALUES)]
    found = dequantize_nvfp4(codes, torch.full((32,), 1.5).to(FP8), 2, torch.bfloat16)
    assert found.tolist() == [3 * signed[n] for code in range(256) for n in (code % 16, code // 16)]


def test_zeros_nan_infinity_and_any_layout():
    x = torch.ones(4, 16)
    x[0], x[1, 3], x[2, 3] = 0, math.nan, -math.inf
    back = dequantize_nvfp4(*quantize_nvfp4(x, 0.5), 0.5)
    assert (back[0].any(), back[1].isnan().all(), back[2, 3]) == (False, True, -6 * 448 * 0.5)
    torch.testing.assert_close(back[3], x[3], rtol=0.07, atol=0)
    nothing = torch.zeros(())
    assert not dequantize_nvfp4(*quantize_nvfp4(x[0], nothing), nothing).any()

    (x,) = draw(1, (32, 3, 2))
    turned = x.requires_grad_().permute(2, 1, 0)
    assert raw(quantize_nvfp4(turned, 0.01)) == raw(quantize_nvfp4(turned.contiguous(), 0.01))
    for shape, swizzle in (((0, 16), False), ((3, 0), False), ((0, 16), True), ((16,), True)):
        pair = quantize_nvfp4(torch.ones(shape), 1, swizzle=swizzle)
        assert dequantize_nvfp4(*pair, 1, swizzle=swizzle).shape == shape


PACKED, SCALES = torch.zeros(2, 16, dtype=torch.uint8), torch.ones(2, 2).to(FP8)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: quantize_nvfp4(torch.ones(2, 24), 1), r"multiple of 16.* is \(2, 24\)"),
        (lambda: quantize_nvfp4(torch.ones(()), 1), "multiple of 16"),
        (
            lambda: quantize_nvfp4(torch.ones(16).int(), 1),
            "x must be a tensor of .* not torch.int32",
        ),
        (lambda: quantize_nvfp4(torch.ones(16), 0), "scale must be positive"),
        (lambda: quantize_nvfp4(torch.ones(16), torch.ones(2)), "scale must be one float32"),
        (lambda: quantize_nvfp4(torch.ones(16), 1, swizzle=1), "swizzle must be True or False"),
        (lambda: dequantize_nvfp4(PACKED, SCALES[:1], 1), r"must have shape \(2, 2\)"),
        (lambda: dequantize_nvfp4(PACKED, SCALES, 1, swizzle=True), r"shape \(128, 4\)"),
        (lambda: dequantize_nvfp4(PACKED, SCALES.float(), 1), "block_scales must be a tensor of"),
        (lambda: dequantize_nvfp4(PACKED, SCALES, 1, FP8), "dtype must be float16"),
    ],
)
def test_bad_calls(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()


@pytest.mark.distributed(2)
@on("shm", "gloo", "npu-double", NCCL)
def test_attention_and_the_norm_give_the_pair_of_their_plain_results(rank):
    q, k, v = attention_operands((2, 4, 2, 3, 9, 32), torch.bfloat16)
    found = accel.attention(q, k, v, output_scale=0.002, out_dtype=FP4)
    assert raw(found) == raw(quantize_nvfp4(accel.attention(q, k, v), 0.002))
    assert [part.transpose(1, 2).is_contiguous() for part in found] == [True, True]

    def with_scales(q):
        pair = accel.attention(q, k, v, output_scale=0.002, out_dtype=FP4)
        return q.sum(), pair[1].view(torch.uint8)

    if q.device.type != "npu":
        assert torch.func.grad(with_scales, has_aux=True)(q)[1].shape == found[1].shape

    x, residual, weight = (here(t, torch.bfloat16) for t in draw(rank, (3, 64), (3, 64), (64,)))
    normed, total = all_reduce_rms_norm(x, weight, 1e-5, residual=residual)
    pair, again = all_reduce_rms_norm(x, weight, 1e-5, residual=residual, scale=0.01, out_dtype=FP4)
    assert ([part.dtype for part in pair], torch.equal(again, total)) == ([FP4, FP8], True)
    assert raw(pair) == raw(quantize_nvfp4(normed, 0.01))
    with pytest.raises(ValueError, match="for NVFP4, x's last dimension must be a multiple of 16"):
        all_reduce_rms_norm(x[:, :24], weight[:24], 1e-5, scale=0.01, out_dtype=FP4)
