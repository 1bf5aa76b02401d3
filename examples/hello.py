"""Run it alone, or with `torchrun --standalone --nproc-per-node 4 examples/hello.py`."""

import torch

import accel

ctx = accel.init()
mean = accel.all_reduce(torch.tensor([ctx.rank + 1.0]), "mean")
print(f"rank {ctx.rank} of {ctx.world_size}: {mean.item()}\n", end="")
