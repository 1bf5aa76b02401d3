"""The C++ extension, which may be missing. Loading it does not import torch."""

from accel.errors import AccelError

#: Why the extension cannot be used, or None if it can.
missing_reason: str | None = None
try:
    from .. import _native
except ImportError as error:
    missing_reason = (
        "accel's C++ extension is not available; on Linux, reinstall accel with a C++17 compiler"
        f" ({error})"
    )


def pick_instruction_set(setting: str) -> str | None:
    """The instruction set that ACCEL_CPU_ISA selects, or None without the extension."""
    if missing_reason:
        return None
    usable = _native.instruction_sets()
    if setting != "auto" and setting not in usable:
        raise AccelError(
            f"ACCEL_CPU_ISA={setting}: this processor cannot run that; use one of"
            f" auto, {', '.join(usable)}"
        )
    return usable[0] if setting == "auto" else setting
