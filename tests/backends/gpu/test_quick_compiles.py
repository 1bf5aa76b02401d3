"""Tests, without a GPU, that the peer-memory kernels compile and the HIP binding matches HIP."""

import ctypes
import itertools
import re
from pathlib import Path

import pytest
import torch

import accel
from accel.backends.gpu.ipc import peer_memory
from accel.backends.gpu.ipc.status_words import StatusWords
from accel.backends.rocm import memory as hip
from accel.tensors import codecs, nvfp4
from accel.tensors.norm import Norm
from support.commands import require, require_module, run
from support.gpu_targets import FLOAT8, TARGETS

pytestmark = pytest.mark.slow

triton = require_module("triton")

# MEAN shares SUM's kernel and MIN shares MAX's, through a run-time argument, so two ops suffice.
KINDS = [(numel, op, "fp") for numel in (16, 1 << 20) for op in ("sum", "max")]
KINDS += [(1 << 20, "sum", codec) for codec in codecs.BITS]
VARIANTS = [(dtype, *kind) for dtype, kind in itertools.product(codecs.DTYPES, KINDS)]


def compile_for(target, size, dtype, numel, op, codec, is_aligned=True):
    """Compiles the kernel that quick-reduce would launch for this call. Returns its assembly."""
    from triton.backends.compiler import GPUTarget

    from accel.backends.gpu.ipc.hardware import Hardware
    from accel.backends.gpu.quick.channel import Channel

    channel = Channel(0, [1 << 40] * size, StatusWords(pinned=False), Hardware(target[0], 66))
    tensor = torch.empty(numel, dtype=dtype)
    (launch,) = channel.launches(tensor, tensor, accel.ReduceOp(op), codec)
    constants = {name: value for name, value in launch.settings.items() if name.isupper()}
    options = {name: value for name, value in launch.settings.items() if name.islower()}
    pointer = {torch.float16: "*fp16", torch.bfloat16: "*bf16", torch.float32: "*fp32"}[dtype]
    types = [pointer, pointer, "i32", ("i64",) * size, "i64", "i32", "i32", *["constexpr"] * 9]
    signature = dict(zip(launch.kernel.arg_names, types, strict=False))
    aligned = [(0,), (1,), (2,)] * is_aligned + [(3, turn) for turn in range(size)]
    hints = {argument: [["tt.divisibility", 16]] for argument in aligned}
    source = triton.compiler.ASTSource(launch.kernel, signature, constants, hints)
    return triton.compile(source, target=GPUTarget(*target), options=options).asm


@pytest.mark.parametrize("name", TARGETS)
@pytest.mark.parametrize("variant", VARIANTS, ids=lambda parts: "-".join(map(str, parts)))
def test_every_variant_compiles_with_system_scope(name, variant):
    _, numel, _, codec = variant
    # The number of ranks only sets how far loops are unrolled, so each variant is compiled for one
    # number. The lossy variants are slow to compile, and mostly get small numbers.
    turn = VARIANTS.index(variant) + list(TARGETS).index(name)
    size = 2 + turn % 7 if codec == "fp" else (2, 3, 2, 8, 2, 4, 2)[turn % 7]
    assembly = compile_for(TARGETS[name], size, *variant, is_aligned=turn % 7 != 2)
    if name == "sm_90":
        needed = ["st.release.sys", "ld.acquire.sys"] if numel > 16 else ["ld.volatile.global.b64"]
        assert [word for word in needed if word not in assembly["ptx"]] == []
        return
    lines = re.findall(r"^\s+([a-z].*?)\s*(?:;.*)?$", assembly["amdgcn"], re.MULTILINE)
    reads_the_status_words = [line for line in lines if re.match(r"\w+_load_dword .*sc0 sc1", line)]
    assert len(reads_the_status_words) >= 2
    if numel == 16:
        messages = [line for line in lines if re.match(r"\w+_(load|store)_dwordx2 v", line)]
        assert len(messages) >= 2 * size - 1
        assert [line for line in messages if "sc0 sc1" not in line] == []
        # No wait may come between the loads of the peers' slots, nor between the stores to them.
        steps = "".join(
            {"global_load_dwordx2": "l", "global_store_dwordx2": "s"}.get(line.split()[0], "w")
            for line in lines
            if line in messages or "vmcnt" in line
        )
        assert ("l" * size in steps, "s" * (size - 1) in steps) == (True, True)
        return
    fences = [line for line in lines if line.startswith(("buffer_wbl2", "buffer_inv"))]
    assert set(fences) == {"buffer_wbl2 sc0 sc1", "buffer_inv sc0 sc1"}
    # In both phases, every wavefront must wait for its stores before the barrier that precedes the
    # release of the flags.
    after_waits = assembly["amdgcn"].split(";;#ASMSTART\n\ts_waitcnt vmcnt(0)")[1:]
    following = [re.search(r"s_barrier|_store|_atomic|branch", text)[0] for text in after_waits]
    assert following == ["s_barrier"] * 2


@pytest.mark.parametrize("name", TARGETS)
@pytest.mark.parametrize(("size", "codec", "wide"), [(8, "fp", 39), (2, "fp", 18), (2, "int8", 4)])
def test_the_width_of_memory_accesses(name, size, codec, wide):
    """The only two-byte accesses are the load of the padding, and the store of NaN."""
    assembly = compile_for(TARGETS[name], size, torch.bfloat16, 1 << 20, "sum", codec)
    if name == "sm_90":
        text, patterns = (
            assembly["ptx"],
            (r"(ld|st)\.global\S*\.[bu]16", r"(ld|st)\.global\S*\.v4\.b32"),
        )
    else:
        text, patterns = assembly["amdgcn"], (r"_(load|store)_u?short", r"_(load|store)_dwordx4 v")
    narrow, found = (len(re.findall(pattern, text)) for pattern in patterns)
    assert (narrow, found >= wide) == (2, True)


@pytest.mark.parametrize("name", TARGETS)
def test_the_windows_kernels_compile(name):
    from triton.backends.compiler import GPUTarget

    from accel.backends.gpu.ipc.hardware import launch_settings
    from accel.backends.gpu.sequence import device_window as kernels

    def build(kernel, types, settings):
        constants = {name: value for name, value in settings.items() if name.isupper()}
        options = {name: value for name, value in settings.items() if name.islower()}
        signature = dict(zip(kernel.arg_names, [*types, "constexpr", "constexpr"], strict=True))
        source = triton.compiler.ASTSource(kernel, signature, constants)
        found = triton.compile(source, target=GPUTarget(*TARGETS[name]), options=options).asm
        return found["ptx" if name == "sm_90" else "amdgcn"]

    settings = launch_settings(TARGETS[name][0])
    barrier = build(kernels.barrier, [("i64",) * 8, "i64", "i32", "i32"], settings)
    fill_nan = build(kernels.fill_nan, ["i64", "i32", "i64", "i64"], settings)
    add = build(
        kernels.add, ["*bf16", "*bf16", "i32"], {"SIZE": 3, "TILE": 256, "enable_fp_fusion": False}
    )
    if name == "sm_90":
        needed = [
            (barrier, "st.release.sys"),
            (barrier, "ld.acquire.sys"),
            (fill_nan, "ld.volatile"),
        ]
        needed.append((add, r"add(\.rn)?\.f32"))
    else:
        needed = [(barrier, "buffer_wbl2 sc0 sc1"), (barrier, "buffer_inv sc0 sc1")]
        needed += [(fill_nan, "_load_dword .*sc0 sc1"), (add, "add_f32")]
    assert [pattern for text, pattern in needed if not re.search(pattern, text)] == []


@pytest.mark.parametrize("name", TARGETS)
@pytest.mark.parametrize("result", ["plain", "float8", "nvfp4"])
def test_the_norms_kernel_compiles(name, result):
    """The quantising variants are two-shot, with a residual and rounding before the weight."""
    from triton.backends.compiler import GPUTarget

    from accel.backends.gpu.ipc.hardware import Hardware
    from accel.backends.gpu.quick.channel import Channel

    is_full, is_nvfp4 = result != "plain", result == "nvfp4"
    size, (float8, narrow, conversion) = 2 + is_full, FLOAT8[name]
    hardware = Hardware(TARGETS[name][0], 66, supports_pdl=name == "sm_90")
    channel = Channel(0, [1 << 40] * size, StatusWords(pinned=False), hardware)
    x, kind = (
        (torch.empty(64, 4096).bfloat16(), "*bf16") if is_full else (torch.empty(1, 9), "*fp32")
    )
    extras = (
        (x, torch.ones(()), nvfp4.DTYPE if is_nvfp4 else float8, True)
        if is_full
        else (None, None, x.dtype)
    )
    norm = Norm(x[0], 1e-5, *extras)
    launch = channel.norm_launch(x, norm, nvfp4.empty(x) if is_nvfp4 else x.to(norm.out_dtype), x)
    constants = {name: value for name, value in launch.settings.items() if name.isupper()}
    options = {name: value for name, value in launch.settings.items() if name.islower()}
    types = [
        kind,
        kind,
        kind,
        "*fp32",
        "*u8" if is_nvfp4 else narrow if is_full else kind,
        "*u8",
        kind,
        "fp32",
    ]
    types += [("i64",) * size, "i64", "i32", *["constexpr"] * len(constants)]
    signature = dict(zip(launch.kernel.arg_names, types, strict=True))
    for absent in ["block_scales"] * (not is_nvfp4) + ["residual", "scale"] * (not is_full):
        signature[absent], constants[absent] = "constexpr", None
    source = triton.compiler.ASTSource(launch.kernel, signature, constants)
    found = triton.compile(source, target=GPUTarget(*TARGETS[name]), options=options).asm
    text = found["ptx" if name == "sm_90" else "amdgcn"]
    assert re.search(
        "ld.volatile.global.b64" if name == "sm_90" else "_load_dwordx2.*sc0 sc1", text
    )
    assert (conversion in found["ttir"]) == (result == "float8")


HEADERS = Path(triton.__file__).parent / "backends/amd/include"
PRELUDE = """
#define __HIP_PLATFORM_AMD__
#include <hip/hip_runtime_api.h>
#include <type_traits>
"""


def test_the_hip_binding_agrees_with_the_headers(tmp_path):
    checks = {
        "sizeof(hipIpcMemHandle_t)": ctypes.sizeof(peer_memory.IpcHandle),
        "hipIpcMemLazyEnablePeerAccess": peer_memory.LAZY_ENABLE_PEER_ACCESS,
        "hipStreamCaptureModeRelaxed": peer_memory.CAPTURE_MODE_RELAXED,
        "hipDeviceMallocUncached": hip.UNCACHED,
        "sizeof(hipStreamCaptureMode)": ctypes.sizeof(ctypes.c_int),
        "sizeof(hipError_t)": ctypes.sizeof(ctypes.c_int),
    }
    spellings = {
        ctypes.c_void_p: "void*",
        ctypes.c_size_t: "size_t",
        ctypes.c_uint: "unsigned",
        ctypes.c_int: "int",
        peer_memory.IpcHandle: "hipIpcMemHandle_t",
        ctypes.POINTER(peer_memory.IpcHandle): "hipIpcMemHandle_t*",
        ctypes.POINTER(ctypes.c_void_p): "void**",
        ctypes.POINTER(ctypes.c_int): "hipStreamCaptureMode*",
    }
    lines = [f"static_assert({expression} == {value});" for expression, value in checks.items()]
    for name, types in hip.HipMemory.functions.values():
        arguments = [spellings[kind] for kind in types]
        if name.endswith("Async"):
            arguments[-1] = "hipStream_t"
        lines.append(f"hipError_t (*use_{name})({', '.join(arguments)}) = {name};")
    lines.append("static_assert(std::is_pointer_v<hipStream_t>);")
    (tmp_path / "check.cpp").write_text(PRELUDE + "\n".join(lines))
    run(require("c++"), "-std=c++17", "-fsyntax-only", f"-I{HEADERS}", tmp_path / "check.cpp")


RUNTIME = """
#include <string.h>
hipError_t hipExtMallocWithFlags(void** address, size_t bytes, unsigned flags) {
  *address = (void*)(0x7f0000000000 + bytes);
  return flags == hipDeviceMallocUncached ? hipSuccess : hipErrorInvalidValue;
}
hipError_t hipIpcGetMemHandle(hipIpcMemHandle_t* handle, void* address) {
  memcpy(handle->reserved + HIP_IPC_HANDLE_SIZE - 8, &address, 8);
  return hipSuccess;
}
hipError_t hipIpcOpenMemHandle(void** address, hipIpcMemHandle_t handle, unsigned flags) {
  memcpy(address, handle.reserved + HIP_IPC_HANDLE_SIZE - 8, 8);
  return *address && flags == hipIpcMemLazyEnablePeerAccess ? hipSuccess : hipErrorInvalidValue;
}
hipError_t hipGetLastError() { return hipSuccess; }
const char* hipGetErrorString(hipError_t) { return "invalid argument"; }
"""


def test_the_binding_calls_the_runtime_that_is_loaded(tmp_path):
    (tmp_path / "hip.cpp").write_text(PRELUDE + RUNTIME)
    library = tmp_path / "libamdhip64.so.7.13.26183-83e9908b71"
    run(require("c++"), "-shared", "-fPIC", f"-I{HEADERS}", "-o", library, tmp_path / "hip.cpp")
    with pytest.raises(accel.PlatformError, match="has not loaded libamdhip64"):
        hip.HipMemory()
    ctypes.CDLL(library)
    memory = hip.HipMemory()
    assert memory.open(memory.export(memory.allocate(5 << 30))) == 0x7F0000000000 + (5 << 30)
    with pytest.raises(accel.PlatformError, match=r"invalid argument.*HSA_ENABLE_IPC_MODE_LEGACY"):
        memory.open(bytes(64))


def test_rocm_serves_only_the_architectures_that_are_compiled_here(machine):
    machine.build(hip="7.0")
    machine.install_amd(90010)
    with pytest.raises(accel.PlatformError, match="serves gfx942 and gfx950, not gfx90a"):
        accel.current_platform().peer_memory(0)
