"""GPU properties and Triton launch options for the kernels that wait for peers."""

from typing import Any, NamedTuple

#: The default number of threads in a Triton program.
THREADS = 128


class Hardware(NamedTuple):
    """The GPU properties that determine the buffer sizes and the launch grids."""

    #: Triton's backend: "cuda" or "hip".
    target: str
    #: How many SMs (compute units on AMD) one rank's kernels may occupy. It must be the same on all
    #: ranks, because it determines the buffer layout and the number of programs.
    processors: float
    #: Whether the GPU supports programmatic dependent launch, in which a kernel starts while the
    #: previous one is finishing. NVIDIA GPUs do from sm_90 on.
    supports_pdl: bool = False


def warp_size(target: str) -> int:
    return 64 if target == "hip" else 32


def launch_settings(target: str, threads: int = THREADS) -> dict[str, Any]:
    """Returns the constexpr arguments and compiler options for a kernel that waits for peers."""
    return {
        "THREADS": threads,
        "TARGET": target,
        "num_warps": threads // warp_size(target),
        "num_stages": 1,
        "enable_fp_fusion": False,
    }
