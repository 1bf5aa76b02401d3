"""Tests, without a GPU, that the attention kernels compile and fit in each GPU's shared memory."""

import pytest
import torch

from accel.platforms.attention import AttentionCall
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
            signature[key] = ("i32",) * len(value)
            hints |= {(place, inner): aligned for inner in range(len(value))}
        elif value is None:
            constants[key] = None
        else:
            signature[key] = mangle_type(value)
            hints |= {(place,): aligned} if isinstance(value, torch.Tensor) else {}
    signature = {key: signature.get(key, "constexpr") for key in launch.kernel.arg_names}
    source = triton.compiler.ASTSource(launch.kernel, signature, constants, hints)
    return triton.compile(source, target=GPUTarget(*TARGETS[name]), options=options)


@pytest.mark.parametrize("name", TARGETS)
@pytest.mark.parametrize("length", [1, 1024])
def test_attention_compiles(name, length):
    """Length 1 is a decoding step with float8 output. Length 1024 is a causal prefill."""
    from accel.backends.gpu.attention import launches

    (float8, _, conversion), decodes = FLOAT8[name], length == 1
    dtype = torch.bfloat16 if decodes else torch.float16
    q, k = torch.empty(2, 8, length, 128, dtype=dtype), torch.empty(2, 2, 1024, 128, dtype=dtype)
    narrowing = (torch.ones(()), float8) if decodes else (None, dtype)
    call = AttentionCall(q, k, k, not decodes, 0.1, *narrowing, False)
    tile = launches.tile_for(call, launches.Chip(132, SHARED_BYTES[name]))
    found = build(name, launches.attention(call, new_result(q, k, call.out_dtype), tile))
    assert ("mma" in found.asm["ptx"]) if name == "sm_90" else ("v_mfma" in found.asm["amdgcn"])
    assert (conversion in found.asm["ttir"]) == decodes
    assert found.metadata.shared <= SHARED_BYTES[name]


@pytest.mark.parametrize("name", TARGETS)
def test_quantisation_compiles(name):
    from accel.backends.gpu.attention import launches

    (float8, _, conversion), values = FLOAT8[name], torch.empty(2, 3, 5, 80).bfloat16()
    launch = launches.quantize(values, torch.ones(()), new_result(values, values, float8))
    assert conversion in build(name, launch).asm["ttir"]
