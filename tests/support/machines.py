"""Machines that we do not have: their torch build, their kernel's files and their NVML."""

import ctypes
import os
from typing import NamedTuple

import torch

from accel.backends.cuda import nvml
from accel.backends.gpu.common import torch_view
from accel.base import host


class Card(NamedTuple):
    uuid: str
    name: str = "NVIDIA H100"
    capability: tuple = (9, 0)
    mig: bool = False
    permitted: bool = True


class Machine:
    """At first: a CPU build of torch, and no accelerator."""

    def __init__(self, monkeypatch, root):
        self._patch, self.root, self._libraries = monkeypatch, root, {}
        #: What torch would say in a child process. None if asking is an error.
        self.torch_sees = None
        monkeypatch.setattr(host, "ROOT", root)
        monkeypatch.setattr(ctypes, "CDLL", self._open)
        monkeypatch.setattr(nvml, "inventory", nvml.inventory.__wrapped__)
        monkeypatch.setattr(torch_view, "_ask_in_child", self._ask_torch)
        monkeypatch.setattr(torch.cuda, "is_initialized", lambda: False)
        for name in ("is_available", "device_count", "init", "_lazy_init"):
            monkeypatch.setattr(torch.cuda, name, _starts_the_driver)
        for name in [name for name in os.environ if name.endswith(("_DEVICES", "_DEVICE_ORDER"))]:
            monkeypatch.delenv(name)
        self.build()

    def build(self, cuda=None, hip=None):
        self._patch.setattr(torch.version, "cuda", cuda)
        self._patch.setattr(torch.version, "hip", hip)

    def set(self, **variables):
        for name, value in variables.items():
            self._patch.setenv(name, value)

    def write(self, path, text=""):
        (self.root / path).parent.mkdir(parents=True, exist_ok=True)
        (self.root / path).write_text(text)

    def plug_in(self, vendor, pci_class):
        self.write("sys/bus/pci/devices/0000:18:00.0/vendor", f"{vendor}\n")
        self.write("sys/bus/pci/devices/0000:18:00.0/class", f"{pci_class}\n")

    def install_nvidia(self, *cards, cuda=13000, error=0, libcuda=True):
        self.plug_in("0x10de", "0x030200")
        if libcuda:
            self._libraries["libcuda.so.1"] = object()
        if cards != (None,):
            self._libraries["libnvidia-ml.so.1"] = _Nvml(cards, cuda, error)

    def install_amd(self, *targets):
        """Two processors, and then a GPU for each `gfx_target_version`."""
        self.write("dev/kfd")
        nodes = "sys/class/kfd/kfd/topology/nodes"
        for node in range(2):
            self.write(f"{nodes}/{node}/properties", "simd_count 0\ngfx_target_version 0\n")
        for number, target in enumerate(targets):
            minor, unique_id = 128 + 8 * number, 0xAB00CDEF00000000 + (number << 48)
            lines = f"gfx_target_version {target}\ndrm_render_minor {minor}\nunique_id {unique_id}"
            self.write(f"{nodes}/{number + 2}/properties", f"simd_count 1216\n{lines}\n")
            self.write(f"dev/dri/renderD{minor}")
            card = f"sys/class/drm/renderD{minor}/device"
            self.write(f"{card}/product_name", f"AMD Instinct number {number}\n")
            self.write(f"{card}/mem_info_vram_total", f"{192 << 30}\n")

    def start_runtime(self, *properties):
        """From now on torch answers for itself."""
        self._patch.setattr(torch.cuda, "is_initialized", lambda: True)
        self._patch.setattr(torch.cuda, "is_available", lambda: True)
        self._patch.setattr(torch.cuda, "init", lambda: None)
        self._patch.setattr(torch._C, "_cuda_getDeviceCount", properties.__len__, raising=False)
        self._patch.setattr(torch.cuda, "_get_device_properties", properties.__getitem__, False)

    def _open(self, name):
        if name not in self._libraries:
            raise OSError(f"{name}: cannot open shared object file")
        return self._libraries[name]

    def _ask_torch(self, settings):
        if self.torch_sees is None:
            raise SystemExit("a child process was started where none is needed")
        return self.torch_sees


def _starts_the_driver():
    raise SystemExit("detection may have started the driver")  # the registry catches Exception


class _Nvml:
    def __init__(self, cards, cuda, error):
        def card(handle):
            return cards[handle.value - 1]

        def open_card(index, handle):
            return _store(handle, index + 1) if cards[index].permitted else 4

        def capability(handle, major, minor):
            return _store(major, card(handle).capability[0]) + _store(
                minor, card(handle).capability[1]
            )

        def memory(handle, out):
            out[0] = 80 << 30

        self.nvmlErrorString = lambda code: {18: b"Driver/library version mismatch"}.get(code, b"?")
        self.nvmlInit_v2 = lambda: error
        self.nvmlShutdown = lambda: 0
        self.nvmlDeviceGetCount_v2 = lambda out: _store(out, len(cards))
        self.nvmlDeviceGetHandleByIndex_v2 = open_card
        self.nvmlDeviceGetMigMode = lambda handle, now, _: _store(now, card(handle).mig)
        self.nvmlDeviceGetCudaComputeCapability = capability
        self.nvmlDeviceGetMemoryInfo = memory
        self.nvmlDeviceGetName = lambda handle, out, _: _store(out, card(handle).name)
        self.nvmlDeviceGetUUID = lambda handle, out, _: _store(out, f"GPU-{card(handle).uuid}")
        self.nvmlSystemGetCudaDriverVersion_v2 = lambda out: _store(out, cuda)
        self.nvmlSystemGetDriverVersion = lambda out, _: _store(out, "580.1")


def _store(out, value):
    getattr(out, "_obj", out).value = value.encode() if isinstance(value, str) else value
    return 0
