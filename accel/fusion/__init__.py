"""An all-reduce and what follows it in a transformer, as one operation."""

from .rms_norm import all_reduce_rms_norm

__all__ = ["all_reduce_rms_norm"]
