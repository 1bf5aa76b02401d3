"""Declares, reads and validates accel's environment variables.

Each function reads the environment anew, and raises AccelError if a value is invalid.
"""

import os
import re
from collections.abc import Sequence
from typing import NamedTuple

from ..errors import AccelError

CODECS = ("fp", "int8", "int6", "int4")
_LARGEST_SIZE = 1 << 50
PLATFORM, QUICK_REDUCE = "ACCEL_PLATFORM", "ACCEL_QUICK_REDUCE"
MIN_BYTES, MAX_BYTES = "ACCEL_QUICK_REDUCE_MIN_BYTES", "ACCEL_QUICK_REDUCE_MAX_BYTES"
LOSSY_BYTES = "ACCEL_QUICK_REDUCE_LOSSY_BYTES"
ATTENTION_BACKEND = "ACCEL_ATTENTION_BACKEND"
KEEP_BACKEND = "ACCEL_RUN_KEEP_BACKEND"
_VARIABLES = (
    PLATFORM,
    ATTENTION_BACKEND,
    "ACCEL_CHECK_CALLS",
    "ACCEL_STALL_SECONDS",
    KEEP_BACKEND,
    QUICK_REDUCE,
    MIN_BYTES,
    MAX_BYTES,
    LOSSY_BYTES,
    "ACCEL_CPU_TRANSPORT",
    "ACCEL_CPU_ISA",
    "ACCEL_CPU_CHUNK_BYTES",
    "DISABLE_FUSED_SEQUENCE_PARALLEL",  # xformers' name
)


class CpuSettings(NamedTuple):
    """The values of ACCEL_CPU_TRANSPORT, ACCEL_CPU_ISA and ACCEL_CPU_CHUNK_BYTES."""

    transport: str
    isa: str
    chunk_bytes: int | None


class QuickReduce(NamedTuple):
    """The ACCEL_QUICK_REDUCE* settings, which select the calls for accel's own GPU all-reduce.

    They apply to calls that do not pass `codec=`.
    """

    #: How values are encoded for sending: one of CODECS, or None if quick-reduce is off.
    codec: str | None
    #: Tensors outside this range of sizes use the vendor's library, unless the call is
    #: deterministic. A `max_bytes` of None means no limit.
    min_bytes: int
    max_bytes: int | None
    #: Tensors below this size use the lossless "fp" codec instead of `codec`.
    lossy_bytes: int
    #: The reason that `accel.explain` reports when `codec` is None.
    why_off: str = "ACCEL_QUICK_REDUCE is off, and the call names no codec"

    def __str__(self) -> str:
        sizes = f"from {self.min_bytes} to {self.max_bytes or 'any'} bytes"
        return f"{self.codec} {sizes}, lossy from {self.lossy_bytes}" if self.codec else "off"


def forced_platform() -> str | None:
    """Returns ACCEL_PLATFORM, or None if it is unset. The platform registry validates the name."""
    return _read(PLATFORM) or None


def attention_backend() -> str:
    """Returns ACCEL_ATTENTION_BACKEND, or "auto" if it is unset.

    The valid names depend on the platform, so the caller validates the name.
    """
    return _read(ATTENTION_BACKEND) or "auto"


def checks_calls() -> bool:
    """Returns whether ACCEL_CHECK_CALLS asks ranks to compare their calls on accelerators."""
    return _choice("ACCEL_CHECK_CALLS", ("0", "1")) == "1"


def stall_seconds() -> float:
    """Returns after how long a wait is reported as a stall, or 0 if it never is."""
    number = re.fullmatch(r"([0-9]{1,9}(?:\.[0-9]*)?) ?s?", _read("ACCEL_STALL_SECONDS") or "60")
    if number is None:
        raise _invalid("ACCEL_STALL_SECONDS", "a number of seconds, or 0 for no report")
    return float(number[1])


def keeps_backend() -> bool:
    """Returns whether `accel run` was given `--keep-backend`."""
    return _choice(KEEP_BACKEND, ("0", "1")) == "1"


def fuses_sequence_parallel() -> bool:
    return _choice("DISABLE_FUSED_SEQUENCE_PARALLEL", ("0", "1")) == "0"


def quick_reduce() -> QuickReduce:
    codec = _choice(QUICK_REDUCE, ("off", *CODECS))
    least = _integer(MIN_BYTES, 0, _LARGEST_SIZE)
    most = _integer(MAX_BYTES, 0, _LARGEST_SIZE)
    lossy = _integer(LOSSY_BYTES, 0, _LARGEST_SIZE)
    if codec == "off":
        return QuickReduce(None, 0, None, 0)
    return QuickReduce(codec, least or 0, most, 2 << 20 if lossy is None else lossy)


def cpu() -> CpuSettings:
    return CpuSettings(
        transport=_choice("ACCEL_CPU_TRANSPORT", ("auto", "shm", "gloo")),
        isa=_choice("ACCEL_CPU_ISA", ("auto", "avx512", "avx2", "portable")),
        chunk_bytes=_integer("ACCEL_CPU_CHUNK_BYTES", 64, 8 << 20),
    )


def problems() -> list[str]:
    """Returns a message for each unknown ACCEL_* variable or invalid value, for `accel doctor`."""
    found = [
        f"{name} is not a setting of accel's"
        for name in os.environ
        if name.startswith("ACCEL_") and name not in _VARIABLES
    ]
    for read in (
        checks_calls,
        stall_seconds,
        keeps_backend,
        fuses_sequence_parallel,
        quick_reduce,
        cpu,
    ):
        try:
            read()
        except AccelError as error:
            found.append(str(error))
    return found


def set_variables() -> dict[str, str]:
    """Returns those of accel's environment variables that are set, with their values."""
    return {name: os.environ[name] for name in _VARIABLES if name in os.environ}


def _read(variable: str) -> str:
    assert variable in _VARIABLES
    # Some are read at each call, and `os.environ.get` takes a microsecond for one that is unset.
    if (raw := getattr(os.environ, "_data", None)) and variable.encode() not in raw:
        return ""
    return os.environ.get(variable, "").strip().lower()


def _choice(variable: str, valid: Sequence[str]) -> str:
    """Returns the variable's value, which must be in `valid`. The default is `valid[0]`."""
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
