"""The float64 reference for attention with masks."""

import math

import torch


def formula(q, k, v, added=0.0):
    """Computes attention in float64 on the CPU. A query that sees no key gives zeros."""
    q, k, v = (t.cpu().double() for t in (q, k, v))
    k, v = (t.repeat_interleave(q.shape[1] // k.shape[1], 1) for t in (k, v))
    scores = q @ k.mT / math.sqrt(q.shape[3]) + added
    return scores.softmax(-1).masked_fill((scores == -math.inf).all(-1, keepdim=True), 0) @ v


def hiding(keeps):
    return torch.where(keeps.cpu(), 0.0, -math.inf).cpu()


def diagonal(length, keys, offset):
    return torch.ones(length, keys, dtype=torch.bool, device="cpu").tril(offset)


def assert_near(found, right):
    tolerance = max(3 * torch.finfo(found.dtype).eps, 2e-5)
    torch.testing.assert_close(found.cpu().double(), right, rtol=tolerance, atol=tolerance)
