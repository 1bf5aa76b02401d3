"""Checks that Triton is usable, and launches its kernels.

Importing this module imports neither Triton nor torch.
"""

import functools
import importlib
from typing import Any, NamedTuple

from packaging.version import Version

_OLDEST = "3.6"


@functools.cache
def missing_reason() -> str | None:
    """Returns why Triton cannot be used (it is missing or too old), or None if it can."""
    try:
        version = importlib.import_module("triton").__version__
    except ImportError as error:
        return f"Triton cannot be imported: {error}"
    if Version(version) < Version(_OLDEST):
        return f"accel's kernels need Triton {_OLDEST} or newer, not {version}"
    return None


class Launch(NamedTuple):
    """A Triton kernel with its grid and arguments, ready to be compiled or launched."""

    kernel: Any
    #: The size of the one-dimensional grid.
    programs: int
    arguments: tuple[Any, ...]
    #: The kernel's constexpr arguments (upper case) and Triton's compiler options (lower case).
    settings: dict[str, Any]

    def run(self) -> None:
        self.kernel[(self.programs,)](*self.arguments, **self.settings)

    def load(self) -> None:
        """Compiles the kernel and loads it onto the GPU without launching it.

        Loading blocks until all running kernels have finished, so do it before launching a kernel
        that waits for peers.
        """
        grid = (self.programs, 1, 1)
        compiled = self.kernel.warmup(*self.arguments, grid=grid, **self.settings)
        if compiled is not None:  # Triton's interpreter has nothing to load
            compiled[grid]  # indexing loads the binary
