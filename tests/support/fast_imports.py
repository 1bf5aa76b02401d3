"""Hides the objects that importing torch makes from the garbage collector.

The tests start hundreds of processes. Scanning those objects, during the import and again at exit,
takes a third of a short one's time. Whatever is made after the import is collected as usual.
.ci/run has each of those processes load this module first.
"""

import gc
import sys


def _freeze_during_the_import(phase, details):
    spec = getattr(sys.modules.get("torch"), "__spec__", None)
    if getattr(spec, "_initializing", False):
        gc.freeze()
    elif spec is not None:
        gc.callbacks.remove(_freeze_during_the_import)


gc.callbacks.append(_freeze_during_the_import)
