"""Pauses the garbage collector while a thread reads the frames of other threads.

Python 3.11 may collect while it makes a frame's object. A finaliser can then let the other thread
run on and free that frame, which crashes the process.
"""

import contextlib
import gc
import sys
from collections.abc import Iterator

_NEVER = (1 << 31) - 1


@contextlib.contextmanager
def paused() -> Iterator[None]:
    # With `gc.disable`, the end of the block would undo the program's own call of it.
    threshold = gc.get_threshold()[0]
    if sys.version_info[:2] == (3, 11):
        gc.set_threshold(_NEVER)
    try:
        yield
    finally:
        # The program may have set its own threshold meanwhile, or another pause may be the outer.
        if gc.get_threshold()[0] == _NEVER and threshold != _NEVER:
            gc.set_threshold(threshold)
