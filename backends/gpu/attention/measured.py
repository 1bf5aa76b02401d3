"""Which kernel is the quickest for which shapes, as benchmarks/attention.py measures on an H100."""

from accel.attend.interface import AttentionCall


def triton_is_slower(call: AttentionCall) -> str | None:
    return None


def cudnn_is_slower(call: AttentionCall) -> str | None:
    return None
