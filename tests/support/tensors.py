"""Makes test data, and puts it on the device under test."""

import torch


def here(tensor, dtype=None):
    return tensor.detach().to(torch.get_default_device(), dtype, copy=True)


def draw(seed, *shapes, kind=torch.randn):
    generator = torch.Generator().manual_seed(seed)
    return [kind(shape, generator=generator, device="cpu") for shape in shapes]


CODEC_DTYPES = [torch.float16, torch.bfloat16, torch.float32]


def attention_operands(shape, dtype, seed=0):
    """Laid out as models have them: q token by token, and v as part of a longer cache."""
    batch, heads, key_heads, length, keys, size = shape
    shapes = (batch, length, heads, size), *[(batch, key_heads, keys + n, size) for n in (0, 3)]
    q, k, v = (here(t, dtype) for t in draw(seed, *shapes))
    return q.transpose(1, 2), k, v[:, :, :keys]
