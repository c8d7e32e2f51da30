"""Comparing raw bits, which unlike `torch.equal` tells -0 from 0."""

import torch


def raw(x):
    """All NaNs are made one, since processors differ in the sign and payload that they give."""
    x = x.detach().masked_fill(x.isnan(), torch.nan).contiguous()
    return x.view({2: torch.int16, 4: torch.int32}[x.dtype.itemsize])


def assert_all_same(results):
    """`results` maps a label to a list of tensors."""
    (first, expected), *others = results.items()
    assert others
    for label, found in others:
        for index, (a, b) in enumerate(zip(expected, found, strict=True)):
            assert torch.equal(raw(a), raw(b)), f"result {index} differs: {first} against {label}"


def at_thread_counts(compute, counts=(1, 2, 3, 5, 8)):
    results = {}
    for count in counts:
        torch.set_num_threads(count)
        results[f"{count} threads"] = compute()
    return results


def normal(*shape, dtype=torch.float32, seed=0):
    generator = torch.Generator().manual_seed(seed + sum(shape))
    return torch.randn(shape, generator=generator).to(dtype)


def with_gradients(function, *inputs):
    """The output, then each input's gradient under a seeded upstream gradient."""
    leaves = [x.detach().requires_grad_() for x in inputs]
    out = function(*leaves)
    upstream = normal(*out.shape, seed=99).bfloat16().to(out.dtype)  # exact in every dtype
    return [out.detach(), *torch.autograd.grad(out, leaves, upstream)]
