"""Attention, and the choice of its kernel. `accel.attention` is the function's own name."""
