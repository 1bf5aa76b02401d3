"""Transfers through peer memory, for the sequence-parallel matmuls."""
