"""Tests accel.attention on every backend against a float64 reference, and the choice of backend."""

import itertools
import math

import pytest
import torch

import accel
from accel.platforms import registry
from accel.tensors import dtypes
from support import interpreted
from support.accelerators import NCCL, needs_gpu, needs_triton
from support.ranks import on
from support.tensors import attention_operands, draw, here

FP8 = torch.float8_e4m3fn
#: Batch, heads, key heads, queries, keys and head size.
SHAPES = (
    (2, 4, 4, 37, 37, 64),
    (1, 6, 2, 131, 131, 128),
    (3, 8, 2, 1, 301, 128),
    (2, 3, 1, 1, 1, 64),
    (1, 4, 2, 5, 77, 64),
    (1, 2, 2, 70, 9, 128),
)


def formula(q, k, v, is_causal=False, scale=None):
    """Computes the reference result, softmax(q @ k.T * scale) @ v, in float64 on the CPU."""
    q, k, v = (t.cpu().double() for t in (q, k, v))
    k, v = (t.repeat_interleave(q.shape[1] // k.shape[1], 1) for t in (k, v))
    scores = q @ k.mT * (scale or 1 / math.sqrt(q.shape[3]))
    later = torch.ones(scores.shape[2:], dtype=torch.bool, device="cpu").triu(1)
    return scores.masked_fill(later & is_causal, -math.inf).softmax(-1) @ v


def assert_near(found, right):
    tolerance = max(2 * torch.finfo(found.dtype).eps, 2e-5 * (found.dtype is torch.float32), 1e-12)
    torch.testing.assert_close(found.cpu().double(), right, rtol=tolerance, atol=tolerance)


def steps_apart(found, right):
    """Returns the largest difference between two float8 tensors, in units in the last place."""
    codes = [t.cpu().view(torch.uint8).int() for t in (found, right)]
    first, second = (torch.where(code < 128, code, 128 - code) for code in codes)
    return int((first - second).abs().max())


def check(backend, shape, dtype, is_causal, float8=FP8):
    """Checks a backend's result against `formula`, and its `float8` output unless that is None."""
    q, k, v = attention_operands(shape, dtype)
    options = {"is_causal": is_causal, "scale": 0.05 if shape[0] == 2 else None}
    found = accel.attention(q, k, v, backend=backend, **options)
    assert (found.dtype, found.device) == (dtype, q.device)
    assert found.transpose(1, 2).is_contiguous()
    assert_near(found, formula(q, k, v, **options))
    if float8 is None:
        return
    most = torch.finfo(float8).max
    scale = found.abs().max().float() / most / 2  # the largest values saturate
    narrow = accel.attention(
        q, k, v, output_scale=scale, out_dtype=float8, backend=backend, **options
    )
    right = (found.cpu().float() / scale.cpu()).clamp(-most, most).to(float8)
    assert (narrow.dtype, narrow.shape) == (float8, right.shape)
    assert steps_apart(narrow, right) <= 1
    assert narrow.cpu().float().abs().max() == most


def check_extreme_scales(backend="triton"):
    """Checks quantisation with zero, tiny, huge, infinite and negative output scales.

    There is only one key, so attention returns `v` itself, and the result must be exact.
    """
    q, k, v = attention_operands((1, 1, 1, 1, 1, 64), torch.bfloat16)
    for size, scale in (
        (1, 0),
        (1, 1e-40),
        (1, math.inf),
        (1, -0.01),
        (1e37, 1e36),
        (1e-36, 2e-38),
    ):
        values, scale = v * size, torch.full((), float(scale))
        found = accel.attention(q, k, values, output_scale=scale, backend=backend)
        right = (values.cpu().float() / scale.cpu()).clamp(-448, 448).to(FP8)
        assert steps_apart(found, right) == 0, scale


def check_all(backend, kinds, float8=FP8):
    """Runs `check` on all SHAPES and `kinds` of dtype. Returns each declined (shape, is_causal)."""
    declined = []
    for shape, dtype, is_causal in itertools.product(SHAPES, kinds, (False, True)):
        try:
            check(backend, shape, dtype, is_causal, float8)
        except accel.PlatformError:
            declined.append((shape, is_causal))
    return declined


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["flash", "math"])
def test_the_cpus_backends(backend):
    assert check_all(backend, (torch.bfloat16, torch.float16, torch.float32, torch.float64)) == []
    for float8 in dtypes.FLOAT8:
        check(backend, SHAPES[0], torch.bfloat16, True, float8)


@needs_gpu
@pytest.mark.distributed(1)
@on("nccl")
@pytest.mark.parametrize("backend", ["triton", "cudnn", "flash", "efficient", "math", "auto"])
def test_the_gpus_backends(rank, backend):
    wide = [torch.float32] * (backend in ("efficient", "math", "auto"))
    for (*_, length, keys, _), is_causal in check_all(backend, [torch.bfloat16, torch.half, *wide]):
        # torch's flash kernel aligns a causal mask to the bottom right, unlike accel, and cuDNN
        # needs at least two keys.
        refusals = {"flash": is_causal and length != keys, "cudnn": keys == 1}
        assert refusals.get(backend), (length, keys, is_causal)
    check(backend, (2, 8, 2, 1025, 1025, 128), torch.bfloat16, True)
    q, k, v = attention_operands(SHAPES[0], torch.bfloat16)
    shifted = [torch.cat([t[..., :1], t], -1)[..., 1:] for t in (q, k, v)]
    assert_near(accel.attention(*shifted, backend=backend), formula(q, k, v))
    if backend in ("triton", "math"):
        check_extreme_scales(backend)
    if backend != "triton":
        check(backend, SHAPES[0], torch.bfloat16, True, torch.float8_e5m2)
        check_gradients(backend, torch.float16)


@needs_triton
@pytest.mark.distributed(1, init=False)
@on(None)
def test_the_gpus_kernels_under_the_interpreter(rank):
    interpreted.install()
    shapes = (2, 2, 2, 37, 37, 64), (1, 3, 1, 75, 75, 128), *SHAPES[3:], (1, 8, 2, 1, 301, 128)
    for turn, shape in enumerate(shapes):
        check("triton", shape, (torch.bfloat16, torch.float16)[turn % 2], turn not in (0, 5))
    # The math backend's result goes through the separate quantisation kernel.
    check("math", (2, 3, 1, 9, 9, 80), torch.float32, False)

    q, k, v = attention_operands(SHAPES[3], torch.bfloat16)
    v[0, 0, 0, :2] = torch.tensor([math.nan, -math.inf])
    found = accel.attention(q, k, v, output_scale=1, backend="triton")[0, 0, 0, :2].float()
    torch.testing.assert_close(found, torch.tensor([math.nan, -448]), equal_nan=True)
    check_extreme_scales()
    for reason, change in {
        "only float16 and bfloat16": {"q": q.float(), "k": k.float(), "v": v.float()},
        "no backward": {"q": q.clone().requires_grad_()},
        "one head size": {"v": v[..., :32]},
        "not in order": {"q": q.repeat(1, 1, 1, 2)[..., ::2]},
        "does not convert to": {"output_scale": 1, "out_dtype": torch.float8_e5m2},
    }.items():
        chosen = accel.select_attention_backend(**{"q": q, "k": k, "v": v} | change)
        assert (chosen.backend, reason in chosen.declined["triton"]) == ("math", True)


@pytest.mark.distributed(1)
@on("npu-double")
def test_ascend_uses_its_own_kernel(rank):
    assert check_all("npu-fusion", (torch.bfloat16, torch.float32), None) == []
    q, k, v = attention_operands(SHAPES[0], torch.float16)
    assert accel.select_attention_backend(q, k, v).backend == "npu-fusion"
    chosen = accel.select_attention_backend(q[..., :8], k[..., :8], v)
    assert (chosen.backend, chosen.declined) == (
        "math",
        {"npu-fusion": "v's head size is above q's"},
    )
    with pytest.raises(ValueError, match="no float8 dtype of its own"):
        accel.attention(q, k, v, output_scale=1.0)


def check_gradients(backend, dtype, attention=accel.attention):
    inputs = [t.requires_grad_() for t in attention_operands((1, 4, 2, 9, 9, 64), dtype)]
    (seed,) = draw(5, inputs[0].shape)
    found = attention(*inputs, is_causal=True, backend=backend)
    rights = torch.autograd.grad(formula(*inputs, True), inputs, seed.double())
    for ours, right in zip(
        torch.autograd.grad(found, inputs, here(seed, dtype)), rights, strict=True
    ):
        assert_near(ours / 4, right.cpu().double() / 4)


@pytest.mark.parametrize("backend", ["flash", "math", None])
def test_gradients_also_when_compiled(backend):
    check_gradients(backend, torch.float32)
    torch.compiler.reset()
    compiled = torch.compile(accel.attention, backend="aot_eager", fullgraph=backend is None)
    check_gradients(backend, torch.float32, compiled)


@pytest.mark.distributed(1)
@on("shm", NCCL)
def test_autocast_views_empty_tensors_and_another_size_of_v(rank):
    q, k, v = attention_operands(SHAPES[4], torch.float32)
    with torch.autocast(q.device.type, torch.bfloat16):
        found = [accel.attention(q, k, v.half(), backend=name) for name in ("flash", "math")]
    for result in found:
        assert result.dtype is torch.bfloat16
        assert_near(result, formula(q, k, v))
    for tensors in (
        (q[..., ::2], k[..., ::2], v[..., ::2]),
        (q, k[:, :1].expand_as(k), v[..., :7]),
    ):
        assert_near(accel.attention(*tensors), formula(*tensors))
    windows = q.reshape(1, 4, -1)[..., :68].unfold(2, 64, 1)
    assert_near(accel.attention(windows, k, v), formula(windows, k, v))
    assert accel.attention(q[:, :, :0], k, v, output_scale=1).shape == (1, 4, 0, 64)
    assert accel.attention(q, k[:, :, :0], v[:, :, :0]).tolist() == torch.zeros_like(q).tolist()


def test_the_choice_is_explained_and_can_be_forced(monkeypatch):
    q, k, v = attention_operands(SHAPES[0], torch.float32)
    assert accel.select_attention_backend(q, k, v).backend == "flash"
    assert str(accel.select_attention_backend(q, k, v[..., :8])) == (
        "attention runs on math\n  flash declined: v's head size is not q's"
    )
    with pytest.raises(accel.PlatformError, match=r"backend='flash' cannot .*: v's head size"):
        accel.attention(q, k, v[..., :8], backend="flash")
    monkeypatch.setenv("ACCEL_ATTENTION_BACKEND", "MATH")
    assert accel.select_attention_backend(q, k, v).backend == "math"
    assert accel.select_attention_backend(q, k, v, backend="auto").backend == "flash"
    monkeypatch.setenv("ACCEL_ATTENTION_BACKEND", "triton")
    with pytest.raises(accel.PlatformError, match=r"BACKEND=triton: .* one of auto, flash, math"):
        accel.attention(q, k, v)


class Zeros(accel.AttentionBackend):
    """A third party's backend, which returns zeros."""

    name = "zeros"

    def declines(self, call):
        return "it is not causal" if call.is_causal else None

    def is_slower(self, call):
        return "one key is too few" if call.k.shape[2] == 1 else None

    def run(self, call):
        return self._prepare(call)

    def _prepare(self, call):  # accel's own backends have a method of this name
        return torch.zeros_like(call.q)


@pytest.mark.usefixtures("_no_attention_backends_registered")
def test_a_third_partys_backend_comes_first():
    accel.register_attention_backend("cpu", Zeros())
    q, k, v = attention_operands(SHAPES[0], torch.float32)
    narrow = accel.attention(q, k, v, output_scale=1)
    assert (narrow.dtype, narrow.float().any()) == (FP8, False)
    chosen = accel.select_attention_backend(q, k, v, is_causal=True)
    assert (chosen.backend, chosen.declined) == ("flash", {"zeros": "it is not causal"})
    short = q, k[:, :, :1], v[:, :, :1]
    assert accel.select_attention_backend(*short).declined == {"zeros": "one key is too few"}
    assert not accel.attention(*short, backend="zeros").any()
    with pytest.raises(
        accel.PlatformError, match=r"'zeros' returned .* 64\) on cpu, not .* 8\) on"
    ):
        accel.attention(q, k, v[..., :8])
    with pytest.raises(accel.PlatformError, match="already has an attention backend 'zeros'"):
        accel.register_attention_backend("cpu", Zeros())
    with pytest.raises(accel.PlatformError, match="unknown platform 'tpu'"):
        accel.register_attention_backend("tpu", Zeros())
    with pytest.raises(TypeError, match="an instance of"):
        accel.register_attention_backend("cpu", Zeros)


@pytest.mark.usefixtures("_no_attention_backends_registered")
def test_a_slower_backend_is_better_than_none(monkeypatch):
    monkeypatch.setattr(registry.get_platform("cpu"), "attention_backends", list)
    accel.register_attention_backend("cpu", Zeros())
    q, k, v = attention_operands(SHAPES[3], torch.float32)
    assert accel.select_attention_backend(q, k, v).backend == "zeros"
    with pytest.raises(
        accel.PlatformError, match=r"no attention backend .*zeros: it is not causal"
    ):
        accel.attention(q, k, v, is_causal=True)


def test_each_vendor_lists_its_backends_in_order():
    torchs = ["flash", "efficient", "math"]
    lists = {
        name: accel.get_platform(name).attention_backends() for name in ("cuda", "rocm", "npu")
    }
    assert {name: [backend.name for backend in found] for name, found in lists.items()} == {
        "cuda": ["triton", "flashinfer", "cudnn", *torchs],
        "rocm": ["triton", "aiter", *torchs],
        "npu": ["npu-fusion", "math"],
    }


BAD_CALLS = {
    "k must be a tensor": {"k": None},
    r"must be \[batch, heads, length, head size\]": {"q": torch.ones(4, 3, 8)},
    "not torch.float32, torch.float16 and": {"k": torch.ones(1, 2, 5, 8).half()},
    "one batch": {"q": torch.ones(2, 4, 3, 8)},
    "may differ only in head size": {"v": torch.ones(1, 2, 4, 8)},
    "must divide those of q": {"q": torch.ones(1, 3, 3, 8)},
    "is_causal must be True or False": {"is_causal": 1},
    "scale must be a Python number": {"scale": "1"},
    "scale must be positive and finite": {"scale": math.nan},
    "output_scale must be positive": {"output_scale": 0},
    "output_scale must be one float32": {"output_scale": torch.ones(4)},
    "must be a float8 dtype": {"output_scale": 1, "out_dtype": torch.int8},
    "needs output_scale": {"out_dtype": FP8},
    "backend must be a name": {"backend": 0},
}


@pytest.mark.slow
@pytest.mark.parametrize("message", BAD_CALLS)
def test_bad_calls_say_why_also_when_compiled(message):
    good = {"q": torch.ones(1, 4, 3, 8), "k": torch.ones(1, 2, 5, 8), "v": torch.ones(1, 2, 5, 8)}
    torch.compiler.reset()
    compiled = torch.compile(accel.attention, backend="eager")
    for function in (accel.attention, accel.select_attention_backend, compiled):
        with pytest.raises((TypeError, ValueError), match=message):
            function(**good | BAD_CALLS[message])


@needs_gpu
@pytest.mark.distributed(1)
@on("nccl")
def test_the_gpus_choice_and_a_graph(rank):
    q, k, v = attention_operands((8, 32, 8, 1, 256, 128), torch.bfloat16)
    scale, graph = torch.full((), 0.001), torch.cuda.CUDAGraph()
    assert accel.select_attention_backend(q, k, v, output_scale=scale).backend == "triton"
    with torch.cuda.graph(graph):
        found = accel.attention(q, k, v, output_scale=scale)
    q.neg_(), scale.mul_(2), graph.replay()
    assert steps_apart(found, accel.attention(q, k, v, output_scale=0.002)) == 0

    chosen = accel.select_attention_backend(q.float(), k.float(), v.float())
    assert [*chosen.declined, chosen.backend] == [
        "triton",
        "flashinfer",
        "cudnn",
        "flash",
        "efficient",
    ]
    assert chosen.declined["flash"] == "it does not take torch.float32"
    with pytest.raises(accel.PlatformError, match="can_use_cudnn_attention refuses"):
        accel.attention(q, k[:, :, :1], v[:, :, :1], backend="cudnn")
    q, k, v = attention_operands((1, 32, 8, 512, 512, 128), torch.bfloat16)
    chosen = accel.select_attention_backend(q, k, v, output_scale=scale)
    assert chosen.declined["triton"].endswith("quicker for a prompt with more than 256 keys")
