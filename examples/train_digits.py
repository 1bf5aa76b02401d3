"""Trains a digit classifier whose final weights are bit-identical on 1, 2, 4 or 8 ranks.

    pip install scikit-learn
    python examples/train_digits.py
    torchrun --standalone --nproc-per-node 4 examples/train_digits.py

The data is the UCI Optical Recognition of Handwritten Digits set, by E. Alpaydin and C. Kaynak.
"""

import hashlib

import torch
from sklearn.datasets import load_digits
from torch import nn

import accel

MICRO_BATCHES, MICRO_BATCH_SIZE, STEPS, HELD_OUT = 8, 16, 200, 297

ctx = accel.init()
if MICRO_BATCHES % ctx.world_size:
    raise SystemExit(f"run this on 1, 2, 4 or 8 ranks, not {ctx.world_size}")
torch.set_num_threads(1)  # a matmul's bits depend on how it is split among threads
torch.manual_seed(0)  # every rank draws the same weights and batches

pixels, digits = load_digits(return_X_y=True)
images = torch.tensor(pixels / 16, dtype=torch.float32, device=ctx.device)
labels = torch.tensor(digits, device=ctx.device)
model = nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 10)).to(ctx.device)
weights = list(model.parameters())
optimizer = torch.optim.SGD(weights, lr=0.1, momentum=0.9)

for _ in range(STEPS):
    batch = torch.randint(HELD_OUT, len(images), (MICRO_BATCHES, MICRO_BATCH_SIZE))
    # accel adds ranks as a pairwise tree, and `pairwise_sum` does the same locally. Giving each
    # rank consecutive micro-batches makes the overall order of addition the same at any world size.
    mine = batch.to(ctx.device).chunk(ctx.world_size)[ctx.rank]
    losses = [nn.functional.cross_entropy(model(images[rows]), labels[rows]) for rows in mine]
    by_micro_batch = [torch.autograd.grad(loss, weights) for loss in losses]
    sums = [accel.pairwise_sum(gradients) for gradients in zip(*by_micro_batch, strict=True)]
    for weight, total in zip(weights, accel.all_reduce(sums, deterministic=True), strict=True):
        weight.grad = total / MICRO_BATCHES
    optimizer.step()

accuracy = (model(images[:HELD_OUT]).argmax(1) == labels[:HELD_OUT]).float().mean().item()
values = torch.cat([weight.detach().flatten() for weight in weights]).cpu()
digest = hashlib.sha256(values.numpy().tobytes()).hexdigest()[:16]
if ctx.rank == 0:
    print(f"{ctx.world_size} x {ctx.platform.name}: accuracy {accuracy:.1%}, weights {digest}")
accel.shutdown()
