"""Makes test data, and puts it on the device under test."""

import torch


def here(tensor, dtype=None):
    """Returns a detached copy of `tensor` on the default device, cast to `dtype` if given."""
    return tensor.detach().to(torch.get_default_device(), dtype, copy=True)


def draw(seed, *shapes, kind=torch.randn):
    """Returns one random CPU tensor for each shape, drawn by the function `kind`.

    The values depend only on the arguments, so a rank can reproduce another rank's data.
    """
    generator = torch.Generator().manual_seed(seed)
    return [kind(shape, generator=generator, device="cpu") for shape in shapes]


#: The dtypes that the lossy codecs accept.
CODEC_DTYPES = [torch.float16, torch.bfloat16, torch.float32]


def attention_operands(shape, dtype, seed=0):
    """Returns random q, k and v on the default device, with the strides that they have in a model.

    `shape` is (batch, heads, key heads, queries, keys, head size). Each tensor has the dimensions
    [batch, heads, length, head size]. q is stored token by token, and v is a slice of a longer
    cache.
    """
    batch, heads, key_heads, length, keys, size = shape
    shapes = (batch, length, heads, size), *[(batch, key_heads, keys + n, size) for n in (0, 3)]
    q, k, v = (here(t, dtype) for t in draw(seed, *shapes))
    return q.transpose(1, 2), k, v[:, :, :keys]
