"""The reducers that use NCCL or RCCL, with one Triton kernel in place of several of torch's."""
