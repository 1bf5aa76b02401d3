"""The accelerators that multi-rank tests run on: a real GPU if there is one, and two stand-ins."""

import os
import sys
from pathlib import Path

import pytest
import torch
from torch.utils._pytree import tree_map_only

import accel
from accel.backends.cuda import CudaPlatform
from accel.backends.generic import accelerator
from accel.backends.generic.ordered import OrderedReducer
from accel.backends.gpu import GpuPlatform
from accel.backends.npu import NpuPlatform

DOUBLES = Path(__file__).parent / "doubles"
#: For each accelerator transport, the name of the platform that accel must choose.
PLATFORMS = {"npu-double": "npu", "gpu-double": "double", "nccl": "cuda", "nccl-only": "nccl-only"}

# Tests see no GPU unless they ask for it. The processes that they start inherit both variables.
if "TESTS_GPU" not in os.environ:
    first = os.environ.get("CUDA_VISIBLE_DEVICES", "0").partition(",")[0]
    is_usable = accel.get_platform("cuda").unusable_reason() is None
    os.environ.update(TESTS_GPU=first if is_usable else "", CUDA_VISIBLE_DEVICES="")
GPU = os.environ["TESTS_GPU"]
WITH_GPU = {"CUDA_VISIBLE_DEVICES": GPU}

needs_gpu = pytest.mark.gpu
needs_triton = pytest.mark.imports("triton")
# Older versions cannot load a device that is written in Python.
_DOUBLES_NEED = "2.10.0.dev"
needs_doubles = pytest.mark.needs(torch=_DOUBLES_NEED)
NCCL = pytest.param("nccl", marks=needs_gpu)
ACCELERATORS = ["npu-double", "gpu-double", NCCL]


class WithoutQuickReduce:
    """Gives a platform all of a GPU's reducers except quick-reduce."""

    def reducers(self, group):
        return accelerator.reducers(self, group, after=[OrderedReducer])


class NcclOnly(WithoutQuickReduce, CudaPlatform):
    """The real GPU, on which calls with a codec go over NCCL and not to quick-reduce."""

    name = "nccl-only"


class GpuDouble(WithoutQuickReduce, NpuPlatform):
    """Runs the GPUs' reducers on the simulated NPU."""

    name = "double"
    library_dtypes = GpuPlatform.library_dtypes
    library_averages = GpuPlatform.library_averages


def environment(kind):
    """Returns the variables that make ranks use the accelerator `kind`."""
    if kind == "nccl":
        return WITH_GPU | {"NCCL_SOCKET_IFNAME": "lo"}
    if kind == "nccl-only":
        return environment("nccl") | {"TESTS_PLATFORM": kind}
    if not accel.is_torch_equal_or_newer(_DOUBLES_NEED):
        pytest.skip(f"needs torch {_DOUBLES_NEED} or newer")
    return {"TESTS_PLATFORM": kind}


def install_test_platform():
    """Registers the platform that TESTS_PLATFORM names. Must run before accel detects one."""
    kind = os.environ.pop("TESTS_PLATFORM", None)
    if kind is None:
        return
    if kind == "nccl-only":
        accel.register_platform(kind, NcclOnly)
        return
    os.environ["ASCEND_RT_VISIBLE_DEVICES"] = os.environ["RANK"]
    sys.path.insert(0, str(DOUBLES))
    from torch_npu import hccl, kernels

    if kind == "gpu-double":
        kernels.storage_only.clear()
        hccl.reducible ^= {torch.int16, torch.uint8, torch.float64}
        accel.register_platform("double", GpuDouble)


def moved(data, device):
    return tree_map_only(torch.Tensor, lambda tensor: tensor.to(device), data)
