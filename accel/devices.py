"""What is known about one device."""

from dataclasses import dataclass
from typing import NamedTuple


class Capability(NamedTuple):
    """An NVIDIA compute capability."""

    major: int
    minor: int

    @classmethod
    def parse(cls, capability: int | tuple[int, int]) -> "Capability":
        """From 90 or (9, 0)."""
        if type(capability) is int:
            if capability < 10:
                raise ValueError(
                    f"capability {capability} lacks its minor version: write {capability * 10}"
                )
            return cls(*divmod(capability, 10))
        if isinstance(capability, tuple) and [type(part) for part in capability] == [int, int]:
            return cls(*capability)
        raise TypeError(f"a capability is written like 90 or (9, 0), not {capability!r}")


@dataclass(frozen=True)
class DeviceInfo:
    """A device's description. dtypes go by name, so that it can be made without torch."""

    name: str
    #: In the vendor's own words, such as "sm_90" or "gfx942".
    architecture: str | None = None
    #: In bytes.
    memory: int | None = None
    #: The floating-point dtypes that it computes in, narrowest first.
    dtypes: tuple[str, ...] = ("float32",)
    #: The float8 dtype that its matrix units take.
    fp8_dtype: str | None = None
    #: For NVIDIA's devices only. AMD's numbers look the same and mean something else.
    capability: Capability | None = None
