"""GPU buffers that the ranks of one host map from each other, and failure detection for them.

Quick-reduce and the sequence-parallel transfers both build on this package. `connection` sets up
the buffers. `device_sync` lets kernels wait for peers. `watchdog` and `status_words` end those
waits when a peer dies or the timeout expires.
"""
