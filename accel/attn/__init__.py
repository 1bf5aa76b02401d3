"""Implements `accel.attention`, and chooses the kernel that runs each call.

The package is called `attn` so that it does not hide the function `accel.attention`.
"""
