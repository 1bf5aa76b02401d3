"""Trains a residual MLP whose sequence and hidden layer are split among the ranks.

python examples/sequence_parallel_mlp.py
torchrun --standalone --nproc-per-node 4 examples/sequence_parallel_mlp.py    # the same loss
"""

import torch
from torch.nn import functional

import accel
from accel.parallel import sequence_parallel_leading_matmul, sequence_parallel_trailing_matmul

SEQUENCE, BATCH, WIDTH, HIDDEN, STEPS = 1680, 2, 96, 250, 30

ctx = accel.init()
if SEQUENCE % ctx.world_size:
    raise SystemExit(f"the number of ranks must divide {SEQUENCE}")
torch.manual_seed(0)  # every rank generates the same full tensors, and keeps its own shard


def my_part(whole: torch.Tensor, dim: int) -> torch.Tensor:
    return whole.tensor_split(ctx.world_size, dim)[ctx.rank].to(ctx.device, copy=True)


inputs = torch.randn(SEQUENCE, BATCH, WIDTH)
x, target = my_part(inputs, 0), my_part(inputs + inputs.roll(1, -1).abs(), 0)
gate, up = (my_part(torch.randn(WIDTH, HIDDEN) / WIDTH**0.5, 1).requires_grad_() for _ in range(2))
down = my_part(torch.randn(HIDDEN, WIDTH) / HIDDEN**0.5, 0).requires_grad_()
optimizer = torch.optim.SGD([gate, up, down], lr=3, momentum=0.8)

losses = []
for _ in range(STEPS):
    gated, raised = sequence_parallel_leading_matmul(x, [gate, up])
    y = x + sequence_parallel_trailing_matmul(functional.silu(gated) * raised, down)
    # The total loss is the sum of the ranks' losses. Every weight is sharded rather than
    # replicated, so the gradients need no all-reduce.
    loss = (y - target).square().sum() / inputs.numel()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    losses.append(accel.all_reduce(loss.item()))

if ctx.rank == 0:
    print(f"{ctx.world_size} ranks: the loss went from {losses[0]:.5f} to {losses[-1]:.5f}")
accel.shutdown()
