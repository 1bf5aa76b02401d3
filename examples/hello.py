"""Run it alone, or under torchrun, mpiexec or srun."""

import torch

import accel

ctx = accel.init()  # any vendor, under any launcher or none
mean = accel.all_reduce(torch.tensor([ctx.rank + 1.0], device=ctx.device), "mean")
print(f"rank {ctx.rank} of {ctx.world_size}: {mean.item()}")
accel.shutdown()
