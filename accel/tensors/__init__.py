"""Checks and arithmetic on one rank's tensors. Nothing here communicates."""
