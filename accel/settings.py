"""Every ACCEL_* variable, declared and validated."""

import os
from collections.abc import Sequence
from dataclasses import dataclass

from .errors import AccelError


@dataclass(frozen=True)
class Settings:
    platform: str | None
    cpu_transport: str
    cpu_isa: str
    cpu_chunk_bytes: int | None


def load() -> Settings:
    """Reads the environment as it is now."""
    return Settings(
        # The registry knows the valid names, and checks this one.
        platform=_read("ACCEL_PLATFORM") or None,
        cpu_transport=_choice("ACCEL_CPU_TRANSPORT", ("auto", "shm", "gloo")),
        cpu_isa=_choice("ACCEL_CPU_ISA", ("auto", "avx512", "avx2", "portable")),
        cpu_chunk_bytes=_integer("ACCEL_CPU_CHUNK_BYTES", 64, 8 << 20),
    )


def _read(variable: str) -> str:
    return os.environ.get(variable, "").strip().lower()


def _choice(variable: str, valid: Sequence[str]) -> str:
    value = _read(variable) or valid[0]
    if value not in valid:
        raise _invalid(variable, f"one of {', '.join(valid)}")
    return value


def _integer(variable: str, least: int, most: int) -> int | None:
    value = _read(variable)
    if not value:
        return None
    if not value.isdecimal() or not least <= int(value) <= most:
        raise _invalid(variable, f"a whole number from {least} to {most}")
    return int(value)


def _invalid(variable: str, valid: str) -> AccelError:
    return AccelError(f"{variable}={os.environ[variable]!r} is not valid: use {valid}")
