"""What all of the Triton kernels need. Importing this imports neither Triton nor torch."""

from __future__ import annotations

import contextlib
import functools
import importlib
from typing import TYPE_CHECKING, Any, NamedTuple

from packaging.version import Version

if TYPE_CHECKING:
    from torch import Tensor

_OLDEST = "3.6"


@functools.cache
def missing_reason() -> str | None:
    try:
        version = importlib.import_module("triton").__version__
    except ImportError as error:
        return f"Triton cannot be imported: {error}"
    if Version(version) < Version(_OLDEST):
        return f"it needs Triton {_OLDEST} or newer, not {version}"
    return None


def on_device_of(tensor: Tensor) -> contextlib.AbstractContextManager[object]:
    """Triton launches on the current device."""
    import torch

    return torch.cuda.device_of(tensor)


class Launch(NamedTuple):
    kernel: Any
    programs: int
    arguments: tuple[Any, ...]
    #: The kernel's constants and the compiler's options.
    settings: dict[str, Any]

    def run(self) -> None:
        self.kernel[(self.programs,)](*self.arguments, **self.settings)

    def load(self) -> None:
        """Compiles and loads the kernel. Loading waits for every kernel that is running."""
        grid = (self.programs, 1, 1)
        compiled = self.kernel.warmup(*self.arguments, grid=grid, **self.settings)
        if compiled is not None:  # Triton's interpreter has nothing to load
            compiled[grid]
