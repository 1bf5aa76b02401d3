"""Tests the calls that are prepared once and then only launched: on a GPU, or else interpreted."""

import gc
import itertools
import threading
import weakref
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import accel
from accel.attn import checks, dispatch
from accel.backends.gpu.common.triton_support import Launch
from accel.collectives import plans
from accel.fusion import all_reduce_rms_norm, rms_norm_dispatch
from accel.tensors import traits
from accel.testing.conformance import reference, reference_codecs
from support.accelerators import NCCL, needs_gpu, needs_triton
from support.ranks import on
from support.tensors import CODEC_DTYPES, attention_operands, draw, here

pytestmark = [pytest.mark.slow, needs_triton]


def forbidding(module, name):
    return mock.patch.object(module, name, side_effect=AssertionError("it took the general path"))


def placed(values, offset):
    """Returns `values` on the device, `offset` elements after an aligned address."""
    return here(torch.cat([values[:offset], values]))[offset:]


@pytest.mark.distributed(3, init=False)
@on(None, NCCL)
def test_all_reduces_stay_right_as_shapes_and_addresses_change(started, rank, monkeypatch):
    kinds = [(dtype, "max", {}) for dtype in CODEC_DTYPES] + [(torch.float32, "min", {})]
    kinds += [(torch.bfloat16, op, {"deterministic": True}) for op in ("sum", "mean", "min")]
    kinds += [(torch.float32, "sum", {"codec": codec}) for codec in ("fp", "Int8")]
    # The longer ones go to the library in another dtype, and the shortest is gathered.
    monkeypatch.setattr("accel.backends.gpu.library.reducers._FEW_VALUES", 100)
    layouts = ((1030,), 0), ((2, 515), 1), ((7,), 0), ((1030, 1), 0)
    for seed, ((dtype, op, options), (shape, offset)) in enumerate(
        itertools.product(kinds, layouts)
    ):
        numel = torch.Size(shape).numel()
        if options.get("codec") == "Int8":
            tensors = reference_codecs.gaussians(seed, 3, numel, dtype)
            right = reference_codecs.reduce(tensors, op, "int8")
        else:
            tensors = reference.random_tensors(seed, 3, numel, dtype)
            right = reference.reduce(tensors, op)
        mine = placed(tensors[rank], offset * (rank != 1)).view(shape)
        call = accel.all_reduce_ if seed % 3 else accel.all_reduce
        if rank == 2 and seed % 5 == 0:  # one rank on the general path meets the others
            found = call(mine.repeat_interleave(2, -1)[..., ::2], op, **options)
        else:
            with forbidding(plans, call.__name__):
                found = call(mine, op, **options)
            assert (found is mine) == (call is accel.all_reduce_)
        assert found.shape == shape
        reference.assert_same_bits(found.flatten(), right)


@pytest.mark.distributed([2, 3], init=False)
@on(None, NCCL)
@pytest.mark.parametrize("numel", [2000, 70_000])
def test_a_float16_mean_does_not_overflow(started, rank, world_size, numel):
    (tensors,) = draw(0, (world_size, numel))
    tensors = (tensors * 40).round().clamp(-100, 100) * 32 + 60000
    with forbidding(plans, "all_reduce"):
        found = accel.all_reduce(here(tensors[rank], torch.float16), "mean")
    assert torch.equal(found.cpu(), tensors.half().double().mean(0).half())


@pytest.mark.distributed(2, init=False)
@on(None, NCCL)
def test_settings_and_arguments_are_still_checked(started, rank):
    x = here(torch.full((64,), rank + 1.0))
    assert accel.all_reduce(x, codec="int8").unique().tolist() == [3]
    torch.use_deterministic_algorithms(True)
    with pytest.raises(ValueError, match="determinism is asked for"):
        accel.all_reduce(x, codec="int8")
    torch.use_deterministic_algorithms(False)
    for codec in (["int8"], "int5"):
        with pytest.raises((TypeError, ValueError), match="codec"):
            accel.all_reduce(x, codec=codec)
    version = x._version
    assert accel.all_reduce_(x, codec="int8")._version > version
    assert accel.all_reduce(x.requires_grad_(), codec="int8").requires_grad


@pytest.mark.distributed(2, init=False)
@on(None)
def test_ctrl_c_while_a_call_is_prepared_fails_the_group(started, rank):
    x = torch.ones(64)
    accel.explain(x, codec="fp")
    interrupted = mock.patch.object(Launch, "prepare", side_effect=KeyboardInterrupt)
    with interrupted, pytest.raises(KeyboardInterrupt):
        accel.all_reduce(x, codec="fp")
    with pytest.raises(accel.PeerLostError):
        accel.all_reduce(x, codec="fp")


@pytest.mark.distributed(2, init=False)
@on(None)
def test_a_tensor_too_large_for_a_stand_in_is_not_prepared(started, rank, monkeypatch):
    monkeypatch.setattr("accel.backends.gpu.common.triton_support.SMALL_TENSOR_BYTES", 256)
    with mock.patch.object(Launch, "prepare") as prepare:
        for op, codec, right in (("max", None, 2), ("sum", "fp", 3)):
            for _ in range(2):
                found = accel.all_reduce(torch.full((64,), rank + 1.0), op, codec=codec)
                assert (found.unique().tolist(), prepare.called) == ([right], False)


@pytest.mark.distributed(2, init=False)
@on(None, NCCL)
def test_a_repeated_norm_gives_what_the_first_gave(started, rank):
    for rows, offset, scale in ((2, 0, None), (2, 1, None), (1, 0, 0.01), (1, 0, torch.ones(()))):
        for turn in range(2):
            drawn = draw(rank + 2 * turn, (rows * 64,), (64,), (rows * 64,))
            x, weight, residual = (placed(t.bfloat16(), offset) for t in drawn)
            x, options = x.view(rows, 64), {"residual": residual.view(rows, 64), "scale": scale}
            with mock.patch.object(traits, "of", return_value=None):
                right = all_reduce_rms_norm(x, weight, 1e-5, **options)
            with forbidding(rms_norm_dispatch, "_general") if turn else mock.MagicMock():
                found = all_reduce_rms_norm(x, weight, 1e-5, **options)
            assert [*map(reference.raw, found)] == [*map(reference.raw, right)]
    # A view that needs a copy has other traits, and is never prepared.
    for _ in range(2):
        found = all_reduce_rms_norm(x, weight.repeat_interleave(2)[::2], 1e-5, **options)
        assert [*map(reference.raw, found)] == [*map(reference.raw, right)]


@needs_gpu
@pytest.mark.distributed(2)
@on("nccl")
def test_a_new_thread_may_make_the_first_call(rank):
    x, group, found = torch.full((64,), rank + 1.0), dist.new_group(), []
    x.sum().item()

    def call():
        found.append(accel.explain(x, group, codec="fp").reducer)
        found.append(accel.all_reduce(x, group=group, codec="fp").unique().tolist())

    for _ in range(2):
        (thread := threading.Thread(target=call)).start()
        thread.join()
    assert found == ["quick-reduce", [3]] * 2


@pytest.mark.distributed(1, init=False)
@on(None, NCCL)
def test_attention_is_checked_once_for_each_kind_of_call_and_keeps_no_tensor(started, monkeypatch):
    for backend, keys in itertools.product(("triton", "math"), (5, 6)):
        for seed in range(2):
            q, k, v = attention_operands((1, 2, 1, 1, keys, 16), torch.bfloat16, seed)
            options = {"output_scale": here(torch.tensor(0.01 + seed)), "backend": backend}
            with mock.patch.object(traits, "of", return_value=None):
                right = accel.attention(q, k, v, **options)
            with forbidding(checks, "call_for") if seed else mock.MagicMock():
                assert reference.raw(accel.attention(q, k, v, **options)) == reference.raw(right)
    options = {"is_causal": True}
    accel.attention(q, k, v, **options)
    with pytest.raises(TypeError, match="is_causal"):
        accel.attention(q, k, v, is_causal=1)
    assert accel.attention(q.requires_grad_(), k, v, **options).requires_grad
    for _ in range(2):
        with torch.autocast(q.device.type, torch.float16), torch.no_grad():
            assert accel.attention(q, k, v, **options).dtype is torch.float16
    monkeypatch.setenv("ACCEL_ATTENTION_BACKEND", "none")
    with pytest.raises(accel.PlatformError, match="no such attention backend"):
        accel.attention(q, k, v, **options)

    references = [*map(weakref.ref, (q, k, v))]
    del q, k, v
    gc.collect()
    assert [each() for each in references] == [None] * 3


def test_the_cache_is_bounded(monkeypatch):
    monkeypatch.setattr(traits, "_CAPACITY", 3)
    for keys in range(1, 9):
        q, k, v = attention_operands((1, 1, 1, 1, keys, 8), torch.float32)
        torch.testing.assert_close(accel.attention(q, k, v), (q @ k.mT / 8**0.5).softmax(-1) @ v)
        assert 0 < len(dispatch._prepared) <= 3


@needs_gpu
@pytest.mark.distributed(1)
@on("nccl")
def test_torchs_switches_are_read_at_each_call(rank):
    from torch.nn.attention import SDPBackend, sdpa_kernel

    tensors = attention_operands((1, 2, 2, 9, 9, 64), torch.bfloat16)
    accel.attention(*tensors, backend="flash")
    with sdpa_kernel(SDPBackend.MATH), pytest.raises(accel.PlatformError, match="refuses"):
        accel.attention(*tensors, backend="flash")
