"""Quick-reduce: an all-reduce in one Triton kernel, for 2 to 8 GPUs on one host.

Each rank allocates a buffer that its peers map over IPC, and the kernels write into those buffers
directly. `one_shot` handles small lossless calls, and `two_shot` large or quantised ones.
`device_norm` fuses the all-reduce with an RMSNorm. `reducer` decides which calls use quick-reduce,
and `channel` chooses the kernel and launches it.
"""
