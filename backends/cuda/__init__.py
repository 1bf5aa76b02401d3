"""The platform for NVIDIA GPUs: detects them, describes them, and explains why none is usable.

Importing this module does not import torch. Detection does not initialise CUDA in this process, so
the process can still fork afterwards.
"""

import ctypes
import os
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

from accel.base import host, torch_build
from accel.devices import Capability, DeviceInfo, Teraflops
from accel.errors import PlatformError
from accel.platforms.attention import AttentionBackend
from accel.problem import Problem

from ..generic import masks
from ..gpu import GpuPlatform
from ..gpu.common import torch_view
from ..gpu.common.torch_view import Gpu
from ..gpu.ipc.peer_memory import PeerMemory
from . import data_sheets, mask, nvml
from .flashinfer import FlashInferAttention
from .memory import CudaMemory

if TYPE_CHECKING:
    from ..gpu.ipc.links import Links

_PCI_VENDOR, _PCI_DISPLAY_CLASS = 0x10DE, 0x03


class CudaPlatform(GpuPlatform):
    name = "cuda"
    masks = (mask.VARIABLE,)

    def is_cuda(self) -> bool:
        return True

    def unusable_reason(self) -> str | None:
        if not _is_cuda_build():
            reason = f"{torch_build.describe()} is not a CUDA build"
            if not _has_hardware():
                return reason
            return Problem(
                f"{reason}, though this host has an NVIDIA GPU",
                "Install a CUDA build of torch: see https://pytorch.org/get-started/locally/.",
            )
        return None if self.device_count() else _why_none_is_visible()

    def device_count(self) -> int:
        return len(_visible(in_order=False))

    def visible_devices(self) -> Sequence[int | str]:
        """Returns each visible GPU's nvidia-smi index, or its UUID if no index is known."""
        installed = nvml.inventory()
        if isinstance(installed, str):
            return [f"GPU-{gpu.uuid}" for gpu in _visible()]
        numbers = {gpu.uuid: number for number, gpu in installed.gpus.items()}
        return [numbers.get(gpu.uuid, f"MIG-{gpu.uuid}") for gpu in _visible()]

    def describe_device(self, index: int) -> DeviceInfo:
        gpu = _visible()[index]
        installed = nvml.inventory()
        if not isinstance(installed, str):
            # Prefer NVML's description even after CUDA is initialised, so that the answer does not
            # change: torch's total memory excludes what the driver reserves.
            gpu = next((same for same in installed.gpus.values() if same.uuid == gpu.uuid), gpu)
        capability = Capability(gpu.major, gpu.minor)
        bfloat16 = ("bfloat16",) if capability >= (8, 0) else ()
        return DeviceInfo(
            name=gpu.name,
            architecture=f"sm_{gpu.major}{gpu.minor}",
            memory=gpu.memory or None,
            dtypes=(*bfloat16, "float16", "float32", "float64"),
            fp8_dtype="float8_e4m3fn" if capability >= (8, 9) else None,
            capability=capability,
        )

    def sharing_environment(self, rank: int) -> Mapping[str, str]:
        # NCCL rejects two ranks on one GPU. With distinct host ids it treats them as being on
        # different hosts, and connects them over sockets.
        return {"NCCL_HOSTID": f"accel-rank-{rank}", "NCCL_IB_DISABLE": "1"}

    def attention_backends(self) -> Sequence[AttentionBackend]:
        triton, *others = super().attention_backends()
        return [triton, FlashInferAttention(self), *others]

    def _data_sheet(self, index: int) -> Teraflops | None:
        return data_sheets.find(self.get_device_name(index))

    def _mask_for(self, indices: Sequence[int]) -> dict[str, str]:
        """Returns numbers, which more programs can read, if they are certain. Otherwise UUIDs."""
        visible, installed = _visible(), nvml.inventory()
        known = [] if isinstance(installed, str) else list(installed.gpus.values())
        uuids = [gpu.uuid for gpu in known]
        is_split = not isinstance(installed, str) and installed.partitioned
        has_numbers = (
            len({gpu.name for gpu in known}) == 1 and not is_split and not mask.has_uuids()
        )

        def entry(uuid: str) -> str:
            if has_numbers and uuid in uuids:
                return str(uuids.index(uuid))
            return f"MIG-{uuid}" if is_split and uuid not in uuids else f"GPU-{uuid}"

        return {mask.VARIABLE: ",".join(entry(visible[index].uuid) for index in indices)}

    def _sysfs_folder(self, index: int) -> str | None:
        if address := nvml.pci_address(_visible()[index].uuid):
            return host.pci_folder(*address)
        # NVML does not list a MIG instance among the GPUs.
        return super()._sysfs_folder(index) if self._has_started() else None

    def _card(self) -> str:
        import torch

        # Older NCCL goes by the PCI address alone, which the MIG instances of one GPU share.
        address, uuid = torch_view.current_card()
        goes_by_uuid = torch.distributed.is_nccl_available() and torch.cuda.nccl.version() >= (
            2,
            30,
        )
        return uuid if goes_by_uuid or address is None else address

    def _links(self, index: int) -> "Links":
        from ..gpu.ipc.links import Links

        uuid = _visible()[index].uuid
        return Links(uuid, nvml.linked_to(uuid))

    def peer_memory(self, index: int) -> PeerMemory:
        if not self.has_device_capability(80, index):
            architecture = self.get_device_architecture(index)
            raise PlatformError(f"it needs sm_80 or newer, not {architecture}")
        return CudaMemory()

    def details(self) -> Mapping[str, str]:
        details = {}
        if build := torch_build.field("cuda"):
            details["torch's CUDA"] = build
        if not isinstance(installed := nvml.inventory(), str):
            details["driver"] = installed.driver
            details["driver's CUDA"] = "{}.{}".format(*installed.cuda)
        if mask.VARIABLE in os.environ and not self._has_started():
            details |= masks.unused_entries(mask.VARIABLE, self.device_count())
        return details


def _is_cuda_build() -> bool:
    return bool(torch_build.field("cuda")) and not torch_build.field("hip")


def _has_hardware() -> bool:
    has_driver = (host.ROOT / "proc/driver/nvidia").exists()
    return has_driver or host.has_pci_device(_PCI_VENDOR, _PCI_DISPLAY_CLASS)


def _has_driver_library() -> bool:
    """Returns whether libcuda can be loaded. Loading it does not initialise CUDA."""
    try:
        ctypes.CDLL("libcuda.so.1")
    except OSError:
        return False
    return True


def _is_too_old(installed: nvml.Inventory) -> bool:
    """Returns whether torch was built for a newer major CUDA version than the driver supports."""
    return installed.cuda[0] < int((torch_build.field("cuda") or "0").split(".")[0])


def _visible(in_order: bool = True) -> list[Gpu]:
    """Returns the GPUs that CUDA exposes to this process, in the order of torch's device indices.

    Applies CUDA_VISIBLE_DEVICES to NVML's list where that predicts CUDA's answer. Otherwise asks
    torch, which may need a slow child process. Callers that only count the GPUs pass
    `in_order=False`, which avoids asking torch just for their order.
    """
    if not _is_cuda_build():
        return []
    if torch_view.has_started():
        return torch_view.gpus()
    if not _has_driver_library():
        return []
    installed = nvml.inventory()
    if isinstance(installed, str):  # Jetson boards have CUDA but no NVML
        return torch_view.gpus()
    gpus = list(installed.gpus.values())
    # By default CUDA orders GPUs of different models fastest first, by its own heuristic.
    shuffled = len({gpu.name for gpu in gpus}) > 1
    shuffled &= os.environ.get("CUDA_DEVICE_ORDER") != "PCI_BUS_ID"
    # A driver that looks too old may still work through NVIDIA's forward-compatibility package.
    if installed.partitioned or _is_too_old(installed) or (in_order and shuffled):
        return torch_view.gpus()
    chosen = mask.select(os.environ.get(mask.VARIABLE), [gpu.uuid for gpu in gpus])
    return [gpus[position] for position in chosen]


def _why_none_is_visible() -> str:
    """Explains why a CUDA build of torch sees no GPU, with a cure where there is one."""
    installed, value = nvml.inventory(), os.environ.get(mask.VARIABLE)
    in_container = "In a container, pass the GPUs in, as with `docker run --gpus all`."
    if isinstance(installed, str):
        if "version mismatch" in installed:
            return Problem(
                f"the NVIDIA driver was updated while in use ({installed})", "Restart this host."
            )
        if value is not None and _has_hardware() and _has_driver_library():
            return _masked(value)
        if not _has_hardware():
            return "this host has no NVIDIA GPU or driver"
        return Problem(
            f"this host has an NVIDIA GPU but no working driver ({installed})",
            f"Install NVIDIA's driver, so that nvidia-smi works. {in_container}",
        )
    if not _has_driver_library():
        return Problem(
            "nvidia-smi works, but the driver's libcuda.so.1 cannot be loaded",
            "Install libcuda or, in a container, add `compute` to NVIDIA_DRIVER_CAPABILITIES.",
        )
    if not installed.gpus:
        return Problem(
            "the NVIDIA driver exposes no GPU to this process",
            f"Ask the scheduler for one, as with `srun --gpus 1`. {in_container}",
        )
    if _is_too_old(installed):
        return Problem(
            f"driver {installed.driver} runs CUDA up to {installed.cuda[0]}.{installed.cuda[1]},"
            f" and torch needs {torch_build.field('cuda')}",
            f"Update the driver, or install a build of torch for CUDA {installed.cuda[0]}.",
        )
    if value is None:
        return Problem(
            "the GPUs are in MIG mode, and have no instance",
            "Create one with `nvidia-smi mig`, or turn MIG off.",
        )
    return _masked(value, f"; this host has {len(installed.gpus)}")


def _masked(value: str, remark: str = "") -> Problem:
    return Problem(
        f"every GPU is masked by {mask.VARIABLE}={value!r}{remark}",
        f"Unset {mask.VARIABLE}, or list numbers or UUIDs from `nvidia-smi -L` in it, each once.",
    )
