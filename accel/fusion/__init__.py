"""An all-reduce, or an attention, and what follows it in a transformer, as one operation."""

from typing import TYPE_CHECKING, Any

from .rms_norm import all_reduce_rms_norm

if TYPE_CHECKING:
    from .backend import Backend, Pass

__all__ = ["Backend", "Pass", "all_reduce_rms_norm"]


def __getattr__(name: str) -> Any:
    """These two import torch's compiler, which takes seconds."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from . import backend

    return getattr(backend, name)
