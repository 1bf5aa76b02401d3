"""Makes CPU arithmetic independent of the calling thread's floating-point mode.

A program may change the rounding mode, or flush subnormals to zero. Ranks would then compute
different bits from the same inputs.
"""

import ctypes
import sys

from torch import Tensor

_Environment = ctypes.c_uint64 * 16  # larger than C's fenv_t on any platform

# The interpreter already links libm. PyDLL avoids releasing the GIL for these very short calls.
_libm = ctypes.PyDLL(None)
_save, _load = _libm.fegetenv, _libm.fesetenv
_DEFAULT = (
    ctypes.c_void_p(-1)  # FE_DFL_ENV in glibc and musl
    if sys.platform == "linux"
    else ctypes.byref(ctypes.c_char.in_dll(_libm, "_FE_DFL_ENV"))
)


class DefaultFloatMode:
    """Within the block, this thread rounds to nearest even and keeps subnormals."""

    def __enter__(self) -> None:
        self._saved = _Environment()
        _save(self._saved)
        _load(_DEFAULT)

    def __exit__(self, *exception: object) -> None:
        _load(self._saved)


def add_(left: Tensor, right: Tensor) -> Tensor:
    """Adds `right` to `left` in the default mode."""
    with DefaultFloatMode():
        return left.add_(right)
