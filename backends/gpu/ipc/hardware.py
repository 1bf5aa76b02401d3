"""What a kernel that waits for peers needs to know about the GPU, and how it is launched."""

from typing import Any, NamedTuple

#: The usual number of threads in a Triton program.
THREADS = 128


class Hardware(NamedTuple):
    #: "cuda" or "hip".
    target: str
    #: Multiprocessors, or compute units, that one rank may fill. All ranks must give the same.
    processors: float
    #: Whether a kernel can start while the one before it ends, as on NVIDIA's from sm_90 on.
    starts_early: bool = False


def warp_size(target: str) -> int:
    return 64 if target == "hip" else 32


def launch_settings(target: str, threads: int = THREADS) -> dict[str, Any]:
    """For a kernel that waits for peers."""
    return {
        "THREADS": threads,
        "TARGET": target,
        "num_warps": threads // warp_size(target),
        "num_stages": 1,
        "enable_fp_fusion": False,
    }
