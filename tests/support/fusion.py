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
    wide = x.to(torch.float32)
    wide = wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + eps)
    return weight * wide.to(x.dtype)


def quantize(x, scale, most=448):
    return (x.float() / scale).clamp(-most, most).to(FP8)


def assert_same(found, right):
    """A few values in a hundred may be a step apart. The other rounding would move a quarter."""
    for ours, theirs in zip(found, right, strict=True):
        assert (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape)
        is_wide = ours.dtype is torch.float32
        step = torch.finfo(ours.dtype).eps * (8 if is_wide else 2)
        torch.testing.assert_close(ours.float(), theirs.float(), rtol=step, atol=step / 16)
        assert is_wide or (ours.float() != theirs.float()).float().mean() < 0.03


def rewritten(function, *calls, compare=assert_same, **switches):
    """The pass and its graph's code, having compared the graph's results with the function's."""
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
    return scaled_dot_product_attention(q, k, v, enable_gqa=True, **options)
