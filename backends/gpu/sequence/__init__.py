"""Moves activations between the GPUs of one host while the sequence-parallel matmuls run.

The transfers are direct copies from buffers that the ranks map from each other over IPC.
"""
