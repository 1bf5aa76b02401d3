"""What the backends have in common that call an optional library, such as FlashInfer or AITER.

Importing this module imports neither those nor torch.
"""

import abc
import functools
import importlib
import importlib.util
from typing import Any

from accel.errors import PlatformError
from accel.platforms.attention import AttentionBackend, AttentionCall


class LibraryAttention(AttentionBackend):
    """Calls the function `_function` of the package `name`."""

    title: str
    _function: str
    features = ("float8_cache",)
    _gives_way = _is_steady = True

    def unusable_reason(self) -> str | None:
        return None if _is_installed(self.name) else f"{self.title} is not installed"

    def declines(self, call: AttentionCall) -> str | None:
        q, k, v = call[:3]
        if call.needs_gradient or q.dtype.itemsize != 2:
            return "it takes only float16 and bfloat16, without gradients"
        if not (q.numel() and v.numel()):
            return "a tensor is empty"
        if q.shape[3] != v.shape[3]:
            return "q and v must share one head size"
        if call.is_causal and q.shape[2] > k.shape[2]:
            return "its causal mask needs at least as many keys as queries"
        if reason := self._lacks(call):
            return reason
        try:
            # The import takes seconds, so it waits for a call that the library is likely to get.
            if self.is_slower(call) is None:
                self._load()
        except PlatformError as error:
            return str(error)
        return None

    @abc.abstractmethod
    def _lacks(self, call: AttentionCall) -> str | None:
        """Returns any further reason why the library cannot run `call`."""

    def _load(self) -> Any:
        if isinstance(loaded := _load(self.name, self._function), Exception):
            raise PlatformError(f"{self.title} cannot be loaded: {loaded!r}")
        return loaded


def without_unseen_keys(call: AttentionCall) -> AttentionCall:
    """Cuts off the keys that a causal mask hides from every query.

    These libraries align their mask with the last key, and accel with the first. They then agree.
    """
    if not call.is_causal:
        return call
    length = call.q.shape[2]
    return call._replace(k=call.k[:, :, :length], v=call.v[:, :, :length])


@functools.cache
def _is_installed(package: str) -> bool:
    return importlib.util.find_spec(package) is not None


@functools.cache
def _load(package: str, function: str) -> Any:
    """Returns the function, or the error. The import may start the GPU's runtime."""
    try:
        # Another package on PyPI is also called "aiter".
        return getattr(importlib.import_module(package), function)
    except Exception as error:
        return error.with_traceback(None)
