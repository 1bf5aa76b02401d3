"""ROCm's masks. The lower runtime filters the GPUs first, and HIP then indexes what is left."""

import os
import re
from collections.abc import Sequence

LOWER, UPPER, UPPER_ALIAS = "ROCR_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES"

_C_INTEGERS = {r"\+?0X[0-9A-F]+": 16, r"\+?0[0-7]*": 8, r"\+?[1-9][0-9]*": 10}


def in_force() -> dict[str, str]:
    """The variables that apply, with their values."""
    upper = UPPER if UPPER in os.environ else UPPER_ALIAS
    return {name: os.environ[name] for name in (LOWER, upper) if name in os.environ}


def select(uuids: Sequence[str]) -> list[int]:
    """The positions in `uuids` that stay visible, in HIP's order."""
    chosen = list(range(len(uuids)))
    for name, value in in_force().items():
        apply = _apply_lower if name == LOWER else _apply_upper
        chosen = [chosen[at] for at in apply(value, [uuids[position] for position in chosen])]
    return chosen


def is_refused_by_torch() -> bool:
    """torch raises if HIP's list has more entries than the lower one, whatever they are."""
    lower, upper = os.environ.get(LOWER), os.environ.get(UPPER)
    return lower is not None and upper is not None and upper.count(",") > lower.count(",")


def _apply_lower(mask: str, uuids: Sequence[str]) -> list[int]:
    """An entry that names no GPU, or names one again, ends the list."""
    chosen: list[int] = []
    for entry in (part.strip().upper() for part in mask.split(",")):
        if entry.startswith("GPU-") and entry != "GPU-":
            fits = [at for at, uuid in enumerate(uuids) if uuid.upper().startswith(entry[4:])]
        else:
            fits = [
                int(entry, base) for form, base in _C_INTEGERS.items() if re.fullmatch(form, entry)
            ]
        if len(fits) != 1 or fits[0] >= len(uuids) or fits[0] in chosen:
            break
        chosen += fits
    return chosen


def _apply_upper(mask: str, uuids: Sequence[str]) -> list[int]:
    """An entry that names no GPU, or has a space in it, ends the list. Repeats are skipped."""
    chosen: list[int] = []
    for entry in mask.split(","):
        fits = [
            at
            for at, uuid in enumerate(uuids)
            if entry == str(at) or (entry.startswith("GPU-") and uuid.startswith(entry[4:]))
        ]
        if not fits:
            break
        if fits[0] not in chosen:
            chosen.append(fits[0])
    return chosen
