"""Tests, without a GPU, that attention's kernels and the matmul compile and fit on each GPU."""

import pytest
import torch

from accel.backends.gpu.common.chips import Chip
from accel.platforms.attention import AttentionCall
from accel.tensors import nvfp4
from accel.tensors.heads import new_result
from support.commands import require_module
from support.gpu_targets import FLOAT8, TARGETS

pytestmark = pytest.mark.slow

triton = require_module("triton")

SHARED_BYTES = {"gfx942": 64 << 10, "gfx950": 160 << 10, "sm_90": 227 << 10}


def build(name, launch):
    """Compiles `launch` for the GPU `name`, with the hints that Triton gives aligned arguments."""
    from triton.backends.compiler import GPUTarget
    from triton.runtime.jit import mangle_type

    constants = {key: value for key, value in launch.settings.items() if key.isupper()}
    options = {key: value for key, value in launch.settings.items() if key.islower()}
    signature, hints, aligned = {}, {}, [["tt.divisibility", 16]]
    for place, (key, value) in enumerate(
        zip(launch.kernel.arg_names, launch.arguments, strict=False)
    ):
        if isinstance(value, tuple):
            signature[key] = tuple("constexpr" if each == 1 else "i32" for each in value)
            constants |= {(place, at): 1 for at, each in enumerate(value) if each == 1}
            hints |= {(place, at): aligned for at, each in enumerate(value) if each % 16 == 0}
        elif value is None:
            constants[key] = None
        else:
            signature[key] = mangle_type(value)
            is_aligned = isinstance(value, torch.Tensor) or key in ("columns", "depth")
            hints |= {(place,): aligned} if is_aligned else {}
    signature = {key: signature.get(key, "constexpr") for key in launch.kernel.arg_names}
    source = triton.compiler.ASTSource(launch.kernel, signature, constants, hints)
    return triton.compile(source, target=GPUTarget(*TARGETS[name]), options=options)


@pytest.mark.parametrize("name", TARGETS)
@pytest.mark.parametrize("kind", ["float8 output", "prompt", "split cache"])
def test_attention_compiles(name, kind):
    """The last has a float8 cache, a mask and an NVFP4 result."""
    from accel.backends.gpu.attention import launches

    (float8, _, conversion), one = FLOAT8[name], torch.ones(())
    q, k = torch.empty(2, 8, 1, 128).bfloat16(), torch.empty(2, 2, 256, 128).bfloat16()
    call, outs = AttentionCall(q, k, k, False, 0.1, one, float8, False), (q.to(float8), None)
    if kind == "prompt":
        q = torch.empty(2, 8, 1024, 128).half()
        call, outs = AttentionCall(q, q, q, True, 0.1, None, q.dtype, False), (q, None)
    elif kind == "split cache":
        k, mask = torch.empty(2, 2, 4096, 128, dtype=float8), torch.empty(2, 1, 1, 4096).bool()
        call = AttentionCall(q, k, k, False, 0.1, one, nvfp4.DTYPE, False, mask, one, one)
        outs = nvfp4.empty(q)
    chip = Chip(132, SHARED_BYTES[name], name == "sm_90")
    tile = launches.tile_for(call, chip)
    assert (tile.splits > 1) == (kind == "split cache")
    given = call, outs, one if tile.splits > 1 else None, tile, chip
    found = build(name, launches.attention(*given))
    assert ("mma" in found.asm["ptx"]) if name == "sm_90" else ("v_mfma" in found.asm["amdgcn"])
    assert (conversion in found.asm["ttir"]) == (kind != "prompt")
    assert found.metadata.shared <= SHARED_BYTES[name]
    if tile.splits > 1:
        assert "exp2" in build(name, launches.combine(*given)).asm["ttir"]


@pytest.mark.parametrize("name", TARGETS)
def test_quantisation_compiles(name):
    from accel.backends.gpu.attention import launches

    (float8, _, conversion), values = FLOAT8[name], torch.empty(2, 3, 5, 80).bfloat16()
    launch = launches.quantize(values, torch.ones(()), new_result(values, values, float8))
    assert conversion in build(name, launch).asm["ttir"]
    launch = launches.encode_nvfp4(values, torch.ones(()), *nvfp4.empty(values))
    assert "xi8>" in build(name, launch).asm["ttir"]


@pytest.mark.parametrize("name", TARGETS)
@pytest.mark.parametrize(("rows", "terms"), [(1, 8), (4096, 1), (4096, 8)])
def test_the_matmul_with_a_fixed_order_compiles(name, rows, terms):
    from accel.backends.gpu.matmul import launches, tiles

    x, weight = (torch.empty(terms, n, 64, dtype=torch.bfloat16) for n in (rows, 4096))
    chip = Chip(132, SHARED_BYTES[name], name == "sm_90")
    plan = tiles.plan_for((1, rows, 4096), 64, terms, x.dtype, chip)
    found = build(name, launches.launch(x, weight.mT, x.new_empty(1, rows, 4096), plan, chip)[0])
    assert found.metadata.shared <= SHARED_BYTES[name]
    if name == "sm_90":
        assert "cp.async.bulk.tensor" in found.asm["ptx"]
        # The loop goes on while the tensor cores still work on its last turn.
        assert "wgmma.wait_group.sync.aligned 1" in found.asm["ptx"]
    else:
        assert "v_mfma" in found.asm["amdgcn"]
