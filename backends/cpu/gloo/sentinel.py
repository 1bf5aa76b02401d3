"""Notices at once that another thread has written somewhere.

gloo cannot be asked whether a receive is complete, and its wait cannot be interrupted. But the end
of the buffer shows when the message is there, and then that wait is safe. Watching memory also
spares a sleep, and waking from one takes longer than a small message does.
"""

import ctypes
import time

from ..kernels import extension

# Arbitrary. Data that happens to equal it costs a longer wait, and nothing else.
_UNTOUCHED = 0xACCE_15EE_DF00_D5A1


class Sentinel:
    """Overwrites BYTES bytes at `address`, which must outlive it."""

    BYTES = 8

    def __init__(self, address: int) -> None:
        self._address = address
        ctypes.c_uint64.from_address(address).value = _UNTOUCHED

    def overwrite(self) -> None:
        ctypes.c_uint64.from_address(self._address).value = 0

    def changes_within(self, seconds: float) -> bool:
        """Spins, offering the core and the GIL to others."""
        return _wait_for_change(self._address, _UNTOUCHED, seconds)


def _wait_in_python(address: int, old: int, seconds: float, /) -> bool:
    word = ctypes.c_uint64.from_address(address)
    deadline = time.perf_counter() + seconds
    while word.value == old:
        if time.perf_counter() > deadline:
            return False
        _sched_yield()
    return True


# Unlike os.sched_yield, this releases the GIL in every Python.
_sched_yield = ctypes.CDLL(None).sched_yield
if extension.missing_reason:
    _wait_for_change = _wait_in_python
else:
    from .._native import wait_for_change as _wait_for_change
