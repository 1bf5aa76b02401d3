"""Helpers for listing GPUs, launching Triton kernels and doing arithmetic inside them."""
