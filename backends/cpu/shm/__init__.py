"""Collectives through shared memory, for ranks on one host."""
