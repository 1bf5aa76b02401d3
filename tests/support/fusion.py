"""Model code that the fusion passes match, and a way to run the passes without Inductor."""

import torch
from torch._dynamo.backends.common import aot_autograd
from torch._inductor.decomposition import select_decomp_table
from torch._inductor.fx_passes.post_grad import remove_noop_ops
from torch.nn.functional import scaled_dot_product_attention

import accel
import accel.fusion

FP8 = torch.float8_e4m3fn


def hf_norm(x, weight, eps=1e-5):
    """Computes RMSNorm as Hugging Face's Llama does, rounding to x's dtype before the weight."""
    wide = x.to(torch.float32)
    wide = wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + eps)
    return weight * wide.to(x.dtype)


def quantize(x, scale, most=448):
    """Divides `x` by `scale`, clamps it to [-most, most], and converts it to float8."""
    return (x.float() / scale).clamp(-most, most).to(FP8)


def assert_same(found, right):
    """Asserts that two lists of tensors are equal, up to the last bits of a float32 computation.

    For dtypes narrower than float32, fewer than 3% of the values may differ at all. That catches a
    norm that rounds at the wrong point, before rather than after the weight or the reverse, which
    would change about a quarter of them.
    """
    for ours, theirs in zip(found, right, strict=True):
        assert (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape)
        is_wide = ours.dtype is torch.float32
        step = torch.finfo(ours.dtype).eps * (8 if is_wide else 2)
        torch.testing.assert_close(ours.float(), theirs.float(), rtol=step, atol=step / 16)
        assert is_wide or (ours.float() != theirs.float()).float().mean() < 0.03


def rewritten(function, *calls, compare=assert_same, **switches):
    """Compiles `function` with the fusion pass. Returns the `Pass` and the rewritten graphs' code.

    Each of `calls` is a sequence of arguments. For each, `compare` checks the compiled results
    against the eager ones. `switches` are passed to `accel.fusion.Pass`.
    """
    ours, codes = accel.fusion.Pass(**switches), []

    def compiler(module, _):
        remove_noop_ops(module.graph)
        ours(module.graph)
        module.recompile()
        codes.append(module.code)
        return torch._functorch.aot_autograd.make_boxed_func(module)

    torch.compiler.reset()
    backend = aot_autograd(fw_compiler=compiler, decompositions=select_decomp_table())
    compiled = torch.compile(function, backend=backend, fullgraph=True)
    for inputs in calls:
        compare(compiled(*inputs), function(*inputs))
    return ours, "".join(codes)


def torch_attention(q, k, v, **options):
    """Calls torch's own attention, allowing k and v to have fewer heads than q."""
    return scaled_dot_product_attention(q, k, v, enable_gqa=True, **options)
