"""What a vendor provides, and what users may ask of any vendor."""

from __future__ import annotations

import abc
import pkgutil
from collections.abc import Collection, Mapping, Sequence
from typing import TYPE_CHECKING, Any, ClassVar

from ..base import host
from ..devices import Capability, DeviceInfo
from ..errors import PlatformError

if TYPE_CHECKING:
    from datetime import timedelta

    import torch
    from torch.distributed import ProcessGroup, Store

    from ..comm.reducer import Reducer
    from ..tensors.norm import Norm
    from .attention import AttentionBackend


class Platform(abc.ABC):
    """One kind of device. Streams, events and memory stay torch's.

    A vendor sets the three names and says when it is usable. The other defaults go through torch's
    module for the device type.
    """

    name: ClassVar[str]
    #: torch's name for the devices, as in `torch.device(device_type)`.
    device_type: ClassVar[str]
    #: The vendor's library, by the name that `torch.distributed.init_process_group` takes.
    dist_backend: ClassVar[str]
    #: The dtypes, by name, that the backend reduces with SUM, MAX and MIN. accel does the rest.
    library_dtypes: ClassVar[Collection[str]] = ("float32",)
    #: Whether it has AVG too, which spares a pass over the tensor.
    library_averages: ClassVar[bool] = False
    #: The environment variables that hide devices.
    masks: ClassVar[Sequence[str]] = ()
    #: Environment variables that keep the backend's sockets on the loopback interface.
    loopback_environment: ClassVar[Mapping[str, str]] = {}

    # What a vendor may override.

    @abc.abstractmethod
    def unusable_reason(self) -> str | None:
        """Why this platform cannot be used here, or None if it can. Starts no driver."""

    def visible_devices(self) -> Sequence[int | str]:
        """For each of torch's device indices, the device's number with no mask set, or its id."""
        module = self._device_module()
        return list(range(module.device_count())) if module else []

    def describe_device(self, index: int) -> DeviceInfo:
        """`index` is that of a visible device."""
        properties = self._properties(index)
        return DeviceInfo(
            name=getattr(properties, "name", self.name),
            memory=getattr(properties, "total_memory", None),
        )

    def set_device(self, index: int) -> torch.device:
        """Makes this process use the device with that index, and returns it."""
        import torch

        if self.is_cpu():
            return torch.device("cpu")
        index = self._checked(index)
        self._device_module().set_device(index)
        return torch.device(self.device_type, index)

    def current_device_identity(self) -> str | None:
        """The same in any two processes whose current device is one and the same.

        None if the backend does not mind ranks that share a device.
        """
        if self.is_cpu():
            return None
        index = self._device_module().current_device()
        uuid = str(getattr(self._properties(index), "uuid", "")).strip("0-")
        # A device's number means something only among processes that see the same devices.
        scope = f"{host.identity()}/{uuid}" if uuid else host.device_namespace()
        return f"{scope}/{self.visible_devices()[index]}"

    def sharing_environment(self, rank: int) -> Mapping[str, str]:
        """For tests: variables with which the backend accepts several ranks on one device."""
        return {}

    def reducers(self, group: ProcessGroup) -> Sequence[Reducer]:
        """This platform's reducers for `group`, best first.

        All ranks call it together, once per group, with the first call's device current. They may
        communicate, and must return the same reducers. These must not keep `group` alive: its end
        is what closes them.
        """
        found: Sequence[Reducer] = _generic("accelerator:reducers")(self, group)
        return found

    def attention_backends(self) -> Sequence[AttentionBackend]:
        """This platform's kernels for `accel.attention`, best first. Starts no driver."""
        return [_generic("attention:MathAttention")()]

    def quantize_heads(
        self, values: torch.Tensor, scale: torch.Tensor, dtype: torch.dtype
    ) -> torch.Tensor:
        """For an attention's result, without gradients. Private."""
        from ..tensors import float8

        return float8.quantize(values, scale, dtype)

    def add_rms_norm(self, total: torch.Tensor, norm: Norm) -> tuple[torch.Tensor, torch.Tensor]:
        """`norm.apply(total)`, without gradients. It may overwrite `total`. Private."""
        return norm.apply(total)

    def select_backend(self) -> str:
        """What `accel.select_backend` returns: `dist_backend`, unless there is a better one."""
        return self.dist_backend

    def create_backend(self, store: Store, rank: int, size: int, timeout: timedelta) -> Any:
        """A new torch.distributed backend object, for a stateless group."""
        return _generic("accelerator:create_backend")(self, store, rank, size, timeout)

    def details(self) -> Mapping[str, str]:
        """Versions and the like, for `accel doctor`. A value may be a `Problem`."""
        return {}

    # What users ask.

    def is_cuda(self) -> bool:
        """NVIDIA only."""
        return False

    def is_rocm(self) -> bool:
        return False

    def is_cuda_alike(self) -> bool:
        return self.is_cuda() or self.is_rocm()

    def is_npu(self) -> bool:
        return False

    def is_cpu(self) -> bool:
        return self.device_type == "cpu"

    def device_count(self) -> int:
        """How many devices the masks leave visible."""
        return len(self.visible_devices())

    def get_device_name(self, device: int | torch.device = 0) -> str:
        return self._info(device).name

    def get_device_architecture(self, device: int | torch.device = 0) -> str | None:
        """Such as "sm_90", "gfx942" or "Ascend910B3". No two vendors share a name."""
        return self._info(device).architecture

    def get_device_total_memory(self, device: int | torch.device = 0) -> int | None:
        """In bytes."""
        return self._info(device).memory

    def get_device_capability(self, device: int | torch.device = 0) -> Capability | None:
        """NVIDIA's compute capability, and None for any other vendor's device.

        torch reports (9, 0) for both an H100 and AMD's gfx90a. For AMD, ask for the architecture.
        """
        return self._info(device).capability if self.is_cuda() else None

    def has_device_capability(
        self, capability: int | tuple[int, int], device: int | torch.device = 0
    ) -> bool:
        """Whether it is an NVIDIA GPU of at least this capability, given as 90 or (9, 0)."""
        wanted, found = Capability.parse(capability), self.get_device_capability(device)
        return found is not None and found >= wanted

    def is_device_capability(
        self, capability: int | tuple[int, int], device: int | torch.device = 0
    ) -> bool:
        """Whether it is an NVIDIA GPU of exactly this capability."""
        return Capability.parse(capability) == self.get_device_capability(device)

    def supported_dtypes(self, device: int | torch.device = 0) -> list[torch.dtype]:
        """The floating-point dtypes that the device computes in, float8 apart."""
        import torch

        return [getattr(torch, name) for name in self._info(device).dtypes]

    def fp8_dtype(self, device: int | torch.device = 0) -> torch.dtype | None:
        """The float8 dtype that the device's matrix units take, if any."""
        import torch

        name = self._info(device).fp8_dtype
        return None if name is None else getattr(torch, name)

    def __repr__(self) -> str:
        return f"<accel platform {self.name!r}>"

    def _info(self, device: int | torch.device) -> DeviceInfo:
        return self.describe_device(self._checked(device))

    def _checked(self, device: Any) -> int:
        index = (device.index or 0) if getattr(device, "type", "") == self.device_type else device
        if isinstance(index, bool) or not isinstance(index, int):
            raise TypeError(f"expected an index or a {self.device_type} device, not {device!r}")
        count = self.device_count()
        if not 0 <= index < count:
            why = self.unusable_reason() or f"it has {count}"
            raise PlatformError(f"platform {self.name!r} has no device {index}: {why}")
        return index

    def _properties(self, index: int) -> Any:
        ask = getattr(self._device_module(), "get_device_properties", None)
        return ask(index) if ask else None

    def _device_module(self) -> Any:
        import torch

        return getattr(torch, self.device_type, None)


def _generic(target: str) -> Any:
    """Imports a default implementation by name, because `backends/` depends on this module."""
    return pkgutil.resolve_name(f"accel.backends.generic.{target}")
