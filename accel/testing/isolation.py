"""Context managers that isolate the tests on a rank from each other.

Workers are reused, and pytest's logging and warning plugins do not run in them. So a rank restores
global state, shows logs and reports unhandled exceptions by itself.
"""

import contextlib
import functools
import logging
import os
import random
import sys
import threading
import traceback
import warnings
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import pytest
import torch

from ..platforms import queries


def restoring(device_module: Any) -> contextlib.ExitStack:
    """Saves the global state that tests often change. Closing the returned stack restores it.

    `device_module` is a module such as `torch.cuda`, whose random state is saved too, or None.
    """
    undo = contextlib.ExitStack()
    undo.callback(_restore_environment, dict(os.environ))
    undo.callback(torch.set_default_dtype, torch.get_default_dtype())
    undo.callback(_restore_default_device, torch.get_default_device())
    undo.callback(torch.set_grad_enabled, torch.is_grad_enabled())
    undo.callback(torch.set_num_threads, torch.get_num_threads())
    undo.callback(_restore_determinism, torch.get_deterministic_debug_mode())
    undo.callback(torch.set_anomaly_enabled, torch.is_anomaly_enabled())
    # The getter raises once torch's newer precision API has been used.
    with contextlib.suppress(RuntimeError):
        undo.callback(_restore_precision, torch.get_float32_matmul_precision())
    undo.callback(random.setstate, random.getstate())
    undo.callback(np.random.set_state, np.random.get_state())
    for module in (torch, device_module):
        if hasattr(module, "get_rng_state"):
            undo.callback(module.set_rng_state, module.get_rng_state())
    return undo


def logging_to_stderr(level: int) -> contextlib.ExitStack:
    """Writes log records of at least `level` to stderr, until the returned stack is closed."""
    undo, root, handler = contextlib.ExitStack(), logging.getLogger(), logging.StreamHandler()
    handler.setFormatter(logging.Formatter("%(levelname)-8s %(name)s: %(message)s"))
    undo.callback(root.setLevel, root.level)
    undo.callback(root.removeHandler, handler)
    root.setLevel(level)
    root.addHandler(handler)
    return undo


@contextlib.contextmanager
def warning_of_stray_exceptions() -> Iterator[None]:
    """Collects exceptions raised in threads and `__del__`, and warns of them when the block ends.

    The warnings have the same classes as those that pytest issues for an ordinary test.
    """
    strays: list[Warning] = []

    def note(kind: type[Warning], where: str, stray: Any) -> None:
        lines = traceback.format_exception(stray.exc_type, stray.exc_value, stray.exc_traceback)
        strays.append(kind(f"{lines[-1].strip()}, in {where}\n\n{''.join(lines)}"))

    in_thread = functools.partial(note, pytest.PytestUnhandledThreadExceptionWarning, "a thread")
    in_finalizer = functools.partial(note, pytest.PytestUnraisableExceptionWarning, "a finalizer")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(threading, "excepthook", in_thread)
        patch.setattr(sys, "unraisablehook", in_finalizer)
        yield
    for warning in strays:
        warnings.warn(warning, stacklevel=1)


def _restore_environment(before: Mapping[str, str]) -> None:
    for name in os.environ.keys() - before.keys():
        del os.environ[name]
    os.environ.update(before)


def _restore_default_device(before: torch.device) -> None:
    if torch.get_default_device() == before:
        return
    # Prefer None to "cpu", which installs a torch function mode that intercepts every torch call.
    # That needs a newer torch: in 2.9, `get_default_device` fails after the default is set to None.
    may_unset = before.type == "cpu" and queries.is_torch_equal_or_newer("2.11.0.dev")
    torch.set_default_device(None if may_unset else before)


def _restore_determinism(before: int) -> None:
    if torch.get_deterministic_debug_mode() != before:
        torch.set_deterministic_debug_mode(before)


def _restore_precision(before: str) -> None:
    with contextlib.suppress(RuntimeError):
        if torch.get_float32_matmul_precision() == before:
            return
    torch.set_float32_matmul_precision(before)
