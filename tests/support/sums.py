"""Holds a set of kernels to the contract of `add_products` and `add_rows`."""

import torch
from support.bits import normal

from attnpin.kernels.primitives import LIMIT, RUN, STEP


def on_grid(x):
    return (x.double() / STEP).round().long()


def fresh(device, *shape):
    sums = torch.arange(torch.Size(shape).numel(), device=device).view(shape)
    return sums, torch.zeros(1, dtype=torch.int32, device=device)


def check_products(kernels, dtype, lengths, M, N, device="cpu"):
    """Three groups, of which the second is empty. The last row is in none."""
    runs = [torch.arange(n) + RUN * number for number, n in enumerate((*lengths, 1))]
    places = torch.cat(runs).to(device)
    # Some sums have a fraction of a step, and some are past 32 bits.
    a = (normal(len(places), M) * torch.logspace(-14, 1, M)).to(device, dtype)
    b = normal(len(places), N, seed=1).to(device, dtype)
    ends = torch.tensor([lengths[0], lengths[0], sum(lengths)], device=device)
    (sums, spoiled), expected = fresh(device, 3, M, N), fresh(device, 3, M, N)[0]
    kernels.add_products(sums, spoiled, a, b, places, ends)
    for index, (x, y) in enumerate(zip(*(z[:-1].split(lengths) for z in (a, b)), strict=True)):
        whole = kernels.grouped_outer(x.float(), y.float(), ends.new_tensor([len(x)]))[0]
        expected[2 * (index > 0)] += on_grid(whole)
    assert not spoiled
    if dtype == torch.float32 or kernels.__name__.endswith("cpu.primitives"):
        assert torch.equal(sums, expected)
    else:  # a tensor core has its own order
        assert ((sums - expected).abs() <= 1e-5 * expected.abs().amax(2, True) + 4).all()
    return sums


def check_rows(kernels, dtype, R, N, device="cpu"):
    terms = (normal(R, N) * torch.logspace(-15, 1, N)).to(device, dtype)
    terms[0, :4] = torch.tensor([0.5, 1.5, -2.5, 3.5]) * STEP  # ties
    factors, targets = normal(R, N, seed=1).to(device), torch.arange(R, device=device) % 3
    (sums, spoiled), expected = fresh(device, 3, N), fresh(device, 3, N)[0]
    kernels.add_rows(sums, spoiled, terms, None, targets)
    kernels.add_rows(sums[1:2], spoiled, terms, factors, None)
    expected.index_add_(0, targets, on_grid(terms))
    expected[1] += on_grid(terms * factors).sum(0)
    assert torch.equal(sums, expected)
    assert not spoiled
    return sums


def check_spoiling(kernels, device="cpu"):
    """By one term, or by several that each fit. So many of those would wrap round to zero."""
    cases = ((torch.nan, 1), (-torch.inf, 1), (LIMIT, 1), (LIMIT / 2, 8), (LIMIT / 64, 2))
    for value, count in cases:
        terms = torch.zeros(count, 3, device=device)
        terms[:, 2] = value
        places, ends = torch.arange(count, device=device), torch.tensor([count], device=device)
        (sums, first), (more, second) = fresh(device, 1, 3), fresh(device, 1, 3, 1)
        kernels.add_rows(sums, first, terms, None, None)
        kernels.add_products(more, second, terms, terms.new_ones(count, 1), places * RUN, ends)
        assert first.item() == second.item() == (value != LIMIT / 64), value
