"""Trains a digit classifier whose final weights are bit-identical on any number of ranks.

    pip install scikit-learn
    python examples/train_digits.py
    torchrun --standalone --nproc-per-node 3 examples/train_digits.py

The data is the UCI Optical Recognition of Handwritten Digits set, by E. Alpaydin and C. Kaynak.
"""

import hashlib

import torch
from sklearn.datasets import load_digits
from torch import nn

import accel

MICRO_BATCHES, MICRO_BATCH_SIZE, STEPS, HELD_OUT = 8, 16, 200, 297

ctx = accel.init()
torch.set_num_threads(1)  # a matmul's bits depend on how it is split among threads
torch.manual_seed(0)  # every rank draws the same weights and batches

pixels, digits = load_digits(return_X_y=True)
images = torch.tensor(pixels / 16, dtype=torch.float32, device=ctx.device)
labels = torch.tensor(digits, device=ctx.device)
model = nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 10)).to(ctx.device)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)

for _ in range(STEPS):
    batch = torch.randint(HELD_OUT, len(images), (MICRO_BATCHES, MICRO_BATCH_SIZE))
    optimizer.zero_grad()
    with accel.parallel.micro_batches(model, MICRO_BATCHES) as step:
        for index in step:  # this rank's share
            rows = batch[index]
            step.backward(nn.functional.cross_entropy(model(images[rows]), labels[rows]))
    optimizer.step()

accuracy = (model(images[:HELD_OUT]).argmax(1) == labels[:HELD_OUT]).float().mean().item()
values = torch.cat([weight.detach().flatten() for weight in model.parameters()]).cpu()
digest = hashlib.sha256(values.numpy().tobytes()).hexdigest()[:16]
if ctx.rank == 0:
    print(f"{ctx.world_size} x {ctx.platform.name}: accuracy {accuracy:.1%}, weights {digest}")
accel.shutdown()
