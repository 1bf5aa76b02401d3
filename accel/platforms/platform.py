"""Defines `Platform`, the class that a vendor subclasses to add a device to accel.

docs/vendors.md has a complete example. Importing this module does not import torch.
"""

from __future__ import annotations

import abc
import pkgutil
from collections.abc import Collection, Mapping, Sequence
from typing import TYPE_CHECKING, Any, ClassVar

from ..base import host
from ..devices import DeviceInfo, Teraflops
from ..errors import PlatformError
from .device_layer import DeviceLayer

if TYPE_CHECKING:
    from datetime import timedelta

    import torch
    from torch.distributed import ProcessGroup, Store

    from ..comm.reducer import Reducer
    from ..tensors.norm import Norm
    from .attention import AttentionBackend


class Platform(DeviceLayer, abc.ABC):
    """One kind of device, such as NVIDIA's GPUs: how to detect it, describe it and communicate.

    To add a device, subclass this, set `name`, `device_type` and `dist_backend`, and implement
    `unusable_reason`. Every other member has a default, which uses torch's device module
    (`torch.<device_type>`) and the backend that is registered with torch.distributed. Streams,
    events and memory allocation always go through torch. This class has what a vendor implements.
    What a user asks is in its base class, which answers from these members.

    Publish the subclass as an entry point in the group "accel.platforms", or pass it to
    `accel.register_platform`. accel creates one instance per process, without arguments. Detection
    imports your module even on machines without your device, so import torch and your own runtime
    inside the methods. Check your work with `accel conformance --platform NAME`.
    """

    #: Required. The lower-case name under which the platform is registered, as in ACCEL_PLATFORM.
    name: ClassVar[str]
    #: Required. torch's name for the devices, as in `torch.device(device_type)`.
    device_type: ClassVar[str]
    #: Required. The torch.distributed backend for the vendor's collective library, such as "nccl".
    dist_backend: ClassVar[str]
    #: The names of the dtypes that the library can all-reduce and reduce-scatter with SUM, MAX and
    #: MIN. By default, accel reduces other dtypes by copying them to the CPU. Float MAX and MIN use
    #: the library only if "int32" is listed ("int64" for float64). Whatever is listed, the library
    #: must support all-gather, broadcast and all-to-all of uint8.
    library_dtypes: ClassVar[Collection[str]] = ("float32",)
    #: Whether the library supports ReduceOp.AVG. If not, accel sums and then divides, which costs
    #: another pass over the tensor.
    library_averages: ClassVar[bool] = False
    #: The names of the masks: environment variables that hide devices, like CUDA_VISIBLE_DEVICES.
    #: accel reports their values, for example in `accel doctor`. `visible_devices` must apply them.
    masks: ClassVar[Sequence[str]] = ()
    #: Environment variables that keep the library's sockets on the loopback interface, such as
    #: {"NCCL_SOCKET_IFNAME": "lo"}. accel sets them for a single-host job, unless the user has.
    loopback_environment: ClassVar[Mapping[str, str]] = {}

    @abc.abstractmethod
    def unusable_reason(self) -> str | None:
        """Returns why this platform cannot be used on this machine, or None if it can.

        Required. Detection calls this, possibly before a fork, so it must not initialise the
        driver. If the user can fix the cause, return an `accel.Problem(text, cure)`, which `accel
        doctor` lists with its cure.
        """

    def visible_devices(self) -> Sequence[int | str]:
        """Returns one entry for each device that this process can use, in torch's index order.

        An entry must identify the device whatever the masks say: use the index that the device has
        when no mask is set, or an id such as a UUID.

        The default returns 0 to `torch.<device_type>.device_count() - 1`, or nothing if torch has
        no such module. Override it if a mask can renumber your devices.
        """
        module = self._device_module()
        return list(range(module.device_count())) if module else []

    def describe_device(self, index: int) -> DeviceInfo:
        """Returns the name, architecture, memory and dtypes of the visible device `index`.

        The queries, such as `get_device_name`, check `index` and then call this. The default
        reads the name and memory from `torch.<device_type>.get_device_properties`, if that exists.
        It reports no architecture, and float32 as the only dtype.
        """
        properties = self._properties(index)
        return DeviceInfo(
            name=getattr(properties, "name", self.name),
            memory=getattr(properties, "total_memory", None),
        )

    def set_device(self, index: int) -> torch.device:
        """Makes the visible device `index` the current device, and returns it.

        The default raises PlatformError if there is no such device, and otherwise calls
        `torch.<device_type>.set_device`. If `device_type` is "cpu", it only returns the CPU.
        """
        import torch

        if self.is_cpu():
            return torch.device("cpu")
        index = self._checked_index(index)
        self._device_module().set_device(index)
        return torch.device(self.device_type, index)

    def current_device_identity(self) -> str | None:
        """Returns an id for the current device, by which accel finds ranks that share a device.

        Two processes must get equal ids exactly when they use the same physical device, whatever
        their hosts and masks. accel reduces through the CPU for such ranks, because libraries like
        NCCL reject them. Return None if your library allows ranks to share a device.

        The default combines the host, the device's UUID if torch reports one, and the device's
        entry in `visible_devices`. It returns None if `device_type` is "cpu".
        """
        if self.is_cpu():
            return None
        index = self._device_module().current_device()
        uuid = str(getattr(self._properties(index), "uuid", "")).strip("0-")
        # Without a UUID, device numbers are comparable only among processes that see the same
        # devices.
        scope = f"{host.identity()}/{uuid}" if uuid else host.device_namespace()
        return f"{scope}/{self.visible_devices()[index]}"

    def sharing_environment(self, rank: int) -> Mapping[str, str]:
        """Returns environment variables with which the library accepts ranks that share a device.

        accel's pytest plugin sets them on rank `rank` when a test has more ranks than the machine
        has devices. The default returns none, so such tests do not exercise the library.
        """
        return {}

    def reducers(self, group: ProcessGroup) -> Sequence[Reducer]:
        """Creates the reducers (implementations of the collectives) for `group`, best first.

        Each collective runs on the first reducer that does not decline it. All ranks call this
        method together, once per group, with the device of the group's first collective current. It
        may communicate, and must return the same reducers in the same order on every rank. A
        reducer must not hold a strong reference to `group`, because accel closes the reducers when
        the group is garbage collected.

        The default uses the vendor's library where that gives the right result, and otherwise
        copies to the CPU and reduces there. To add a kernel of your own, return `[YourReducer(),
        *super().reducers(group)]`.
        """
        found: Sequence[Reducer] = _generic("accelerator:reducers")(self, group)
        return found

    def attention_backends(self) -> Sequence[AttentionBackend]:
        """Returns this platform's kernels for `accel.attention`, best first.

        It must not initialise the driver. The default returns only "math", which uses plain torch
        operations and accepts every call. Keep that last in your list, as the fallback.
        """
        return [_generic("attention:MathAttention")()]

    def quantize_heads(
        self, values: torch.Tensor, scale: torch.Tensor, dtype: torch.dtype
    ) -> torch.Tensor:
        """Quantises attention's result: divides `values` by `scale`, and saturates to `dtype`.

        accel calls this when the attention backend did not quantise and no gradient is needed. The
        default uses plain torch operations. This hook is for the built-in platforms, and is not
        public API.
        """
        from ..tensors import float8

        return float8.quantize(values, scale, dtype)

    def _encode_nvfp4(
        self, values: torch.Tensor, scale: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor]:
        from ..tensors import nvfp4

        return nvfp4.encode(values, scale)

    def _multiply_blocks(
        self, lefts: torch.Tensor, rights: torch.Tensor, out: torch.Tensor
    ) -> None:
        from ..tensors import blocks

        blocks.multiply(lefts, rights, out)

    def add_rms_norm(self, total: torch.Tensor, norm: Norm) -> tuple[torch.Tensor, torch.Tensor]:
        """Adds the residual to `total`, an all-reduce's result. Returns (norm of that sum, sum).

        accel calls this when no reducer fused the norm into the all-reduce and no gradient is
        needed. An override must compute what the default, `norm.apply(total)`, does, and may
        overwrite `total`. This hook is for the built-in platforms, and is not public API.
        """
        return norm.apply(total)

    def select_backend(self) -> str:
        """Returns the backend name to pass to `torch.distributed.init_process_group`.

        The default returns `dist_backend`. Override it if you have a better backend than the bare
        library. For example, the CPU platform registers and returns "accel", which wraps gloo.
        """
        return self.dist_backend

    def create_backend(self, store: Store, rank: int, size: int, timeout: timedelta) -> Any:
        """Creates a `dist_backend` backend object for a stateless group of `size` ranks.

        A stateless group exists outside torch.distributed's global state, so accel cannot use
        `new_group` for it. All ranks call this together, and find each other through `store`.

        The default calls the function that was registered for `dist_backend` with
        `torch.distributed.Backend.register_backend`. It also handles "gloo". Override it if your
        backend is created in some other way.
        """
        return _generic("accelerator:create_backend")(self, store, rank, size, timeout)

    def details(self) -> Mapping[str, str]:
        """Returns labelled facts for `accel doctor` to print, such as the driver's version.

        Make a value an `accel.Problem` to have it listed as a problem. The default returns nothing.
        """
        return {}

    # Hooks for the built-in platforms, which are not public API. A plugin that has such facts
    # overrides the query itself: `peak_flops`, `mask_environment` or `nearby_cpus`.

    #: Whether selecting a device starts the runtime, so that device 0 is current until it has.
    _starts_on_selection: ClassVar[bool] = False

    def _is_used_unasked(self) -> bool:
        """Returns whether detection may choose this platform. A user can always ask for it."""
        return True

    def _has_started(self) -> bool:
        """Returns False if the runtime is known not to have started, so that nothing is queued."""
        return bool(getattr(self._device_module(), "is_initialized", lambda: True)())

    def _data_sheet(self, index: int) -> Teraflops | None:
        return None

    def _mask_for(self, indices: Sequence[int]) -> dict[str, str]:
        """Implements `mask_environment` for indices that have been checked."""
        visible = self.visible_devices()
        if self.masks:
            return {self.masks[0]: ",".join(str(visible[index]) for index in indices)}
        if self.device_type != "cpu" and len(indices) < len(visible):
            raise PlatformError(f"accel knows no variable that hides {self.device_type} devices")
        return {}

    def _sysfs_folder(self, index: int) -> str | None:
        """Returns the device's folder in /sys, relative to the root, or None if it is unknown."""
        found = self._properties(index)
        place = [getattr(found, f"pci_{part}_id", None) for part in ("domain", "bus", "device")]
        return None if None in place else host.pci_folder(*place)  # type: ignore[arg-type]

    def _properties(self, index: int) -> Any:
        ask = getattr(self._device_module(), "get_device_properties", None)
        return ask(index) if ask else None


def _generic(target: str) -> Any:
    """Imports a default implementation by name, because `backends/` depends on this module."""
    return pkgutil.resolve_name(f"accel.backends.generic.{target}")
