"""Each fused operator beside the separate ones that it stands for, and beside plain float64."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from support.bits import normal, raw
from torch.nn import functional

from attnpin.invariance import replacements
from attnpin.ops import norms, routing
from attnpin.ops.activations import activation, gated
from attnpin.ops.rotary import rotate

EPS = 1e-5


class Case(NamedTuple):
    fused: Callable
    separate: Callable
    plain: Callable  # in the dtype of its inputs
    shapes: tuple
    same_gradients: bool = True  # as the separate operators', bit for bit


def _plain_norm(x, weight, offset=0.0):
    return x * (x.square().mean(-1, keepdim=True) + EPS).rsqrt() * (weight + offset)


def _added_norm(width):
    def separate(norm, a, b, weight):
        total = a + b
        return total, norm(total, weight)

    return Case(
        lambda a, b, weight: norms.added_norm(a, b, weight, EPS, 1.0, a.dtype),
        partial(separate, lambda x, weight: norms.rms_norm(x, weight, EPS, weight_offset=1.0)),
        partial(separate, partial(_plain_norm, offset=1.0)),
        ((2, 9, width), (2, 9, width), (width,)),
    )


def _gate(kind, plain):
    """On halves of one tensor, as experts have them."""

    def separate(function, both):
        gate, up = both.chunk(2, -1)
        return (function(gate) * up,)

    return Case(
        lambda both: (gated(*both.chunk(2, -1), kind),),
        partial(separate, partial(activation, kind=kind)),
        partial(separate, plain),
        ((3, 2 * 1061),),
    )


def _rotation(span, angles, batch, wide_tables=False):
    def tables(q):
        found = (normal(batch, 3, angles, seed=seed).bfloat16() for seed in (1, 2))
        wide = wide_tables and q.dtype != torch.float64
        return [x.to(q.device, torch.float32 if wide else q.dtype) for x in found]

    def fused(q, k):
        cos, sin = tables(q)
        return rotate(q.transpose(1, 2), k.transpose(1, 2), cos, sin, span, False, cos.dtype)

    def separate(q, k):
        cos, sin = (x[:, None].repeat(1, 1, 1, span // angles) for x in tables(q))

        def turned(x):
            x, rest = x[..., :span], x[..., span:]
            low, high = x.chunk(2, -1)
            return torch.cat([x * cos + torch.cat([-high, low], -1) * sin, rest], -1)

        return turned(q.transpose(1, 2)), turned(k.transpose(1, 2))

    return Case(fused, separate, separate, ((2, 3, 9, 44), (2, 3, 2, 44)))


def _routing(normalize):
    def separate(logits):
        top, chosen = replacements.topk(replacements.softmax(logits, -1, torch.float32), 5)
        top = top / replacements.total(top, -1, True) if normalize else top
        return top.to(logits.dtype), chosen

    def plain(logits):
        top, chosen = (x[:, :5] for x in logits.softmax(-1).sort(descending=True, stable=True))
        return top / top.sum(-1, keepdim=True) if normalize else top, chosen

    def fused(logits):
        return routing.route(logits, 5, normalize, logits.dtype)

    return Case(fused, separate, plain, ((6, 37),), same_gradients=False)


def _mixing():
    """Each of 4 experts scales its rows, and a choice of 4 or 5 is of none."""
    chosen_TC = torch.randint(6, (5, 3), generator=torch.Generator().manual_seed(0))

    def scaled(rows, expert):
        return rows * torch.where(expert < 4, 2.0 ** (expert - 2), 0).to(rows)[..., None]

    def fused(x, weights):
        places_TC, ends_X = routing.sort_choices(chosen_TC.to(x.device), 4)
        expert_R = (torch.arange(15, device=x.device)[:, None] >= ends_X).sum(1)
        rows = scaled(routing.spread(x, places_TC), expert_R)
        return (routing.combine(rows, places_TC, weights, x.dtype),)

    def separate(x, weights):
        wide = torch.promote_types(x.dtype, torch.float32)
        rows = scaled(x[:, None].expand(-1, 3, -1), chosen_TC.to(x.device))
        first, second, third = (rows.to(wide) * weights.to(wide)[..., None]).unbind(1)
        return ((first + second + third).to(x.dtype),)

    return Case(fused, separate, separate, ((5, 1061), (5, 3)), same_gradients=False)


CASES = {
    "added norm": _added_norm(75),
    "added norm of several chunks": _added_norm(4100),
    "gated silu": _gate("silu", functional.silu),
    "gated gelu": _gate("gelu_tanh", partial(functional.gelu, approximate="tanh")),
    "rotation": _rotation(44, 44, 2),
    "rotation of a part": _rotation(10, 10, 1),
    "rotation by shared angles": _rotation(44, 22, 1),
    "rotation by wide tables": _rotation(44, 44, 2, wide_tables=True),
    "routing": _routing(False),
    "normalised routing": _routing(True),
    "mixing": _mixing(),
}


def inputs_of(case, dtype, device="cpu"):
    shapes = enumerate(case.shapes)
    return [normal(*shape, dtype=dtype, seed=seed).to(device) for seed, shape in shapes]


def results_and_gradients(function, inputs):
    leaves = [x.detach().requires_grad_() for x in inputs]
    results = function(*leaves)
    floats = [y for y in results if y.is_floating_point()]
    upstream = [normal(*y.shape, seed=9).bfloat16().to(y) for y in floats]  # exact in any dtype
    return [y.detach() for y in results], list(torch.autograd.grad(floats, leaves, upstream))


def same_bits(found, expected):
    return all(
        a.dtype == b.dtype and torch.equal(*(map(raw, (a, b)) if a.is_floating_point() else (a, b)))
        for a, b in zip(found, expected, strict=True)
    )


def assert_near(found, exact, dtype):
    """Within a few roundings at the scale of the largest."""
    for a, b in zip(found, exact, strict=True):
        error = (a.cpu().double() - b).abs().max()
        assert error <= (max(2 * torch.finfo(dtype).eps, 2e-6) if b.is_floating_point() else 0) * (
            b.abs().max()
        )


def check(name, dtype, device="cpu"):
    case = CASES[name]
    inputs = inputs_of(case, dtype, device)
    results, gradients = results_and_gradients(case.fused, inputs)
    separate = results_and_gradients(case.separate, inputs)
    assert same_bits(results, separate[0])
    if case.same_gradients:
        assert all(map(torch.equal, gradients, separate[1]))  # torch's slices turn -0 into 0
    exact = results_and_gradients(case.plain, [x.cpu().double() for x in inputs])
    assert_near(results + gradients, exact[0] + exact[1], dtype)


def check_norm_gradients(dtype, rows, width, device="cpu"):
    for center in (False, True):
        shapes = [(rows, width), (width,), (width,)][: 2 + center]
        inputs = [normal(*shape, dtype=dtype, seed=seed) for seed, shape in enumerate(shapes)]
        ours = norms.layer_norm if center else norms.rms_norm
        theirs = functional.layer_norm if center else functional.rms_norm
        found = results_and_gradients(
            lambda *given: (ours(*given, EPS),),  # noqa: B023
            [x.to(device) for x in inputs],
        )
        exact = results_and_gradients(
            lambda x, *rest: (theirs(x, (width,), *rest, eps=EPS),),  # noqa: B023
            [x.double() for x in inputs],
        )
        assert_near(found[1], exact[1], dtype)


def check_ties_and_nans(device="cpu"):
    inf, nan = torch.inf, torch.nan
    logits = torch.tensor(
        [[1, 2, 2, 1, 2, 1], [0, -inf, -inf, -inf, 0, -inf], [0, 1, nan, 3, 4, 5], [inf] * 6],
        device=device,
    )
    case = CASES["normalised routing"]
    found = case.fused(logits)
    assert found[1].tolist() == [[1, 2, 4, 0, 3], [0, 4, 1, 2, 3], *[[0, 1, 2, 3, 4]] * 2]
    assert same_bits(found, case.separate(logits))


def check_sorting(tokens, device="cpu"):
    chosen = torch.randint(9, (tokens, 3), generator=torch.Generator().manual_seed(0))
    chosen[chosen == 2] = 3  # an expert with no rows
    places, ends = routing.sort_choices(chosen.to(device), 7)
    assert torch.equal(
        places.cpu().flatten(), chosen.flatten().clamp(max=7).argsort(stable=True).argsort()
    )
    assert ends.tolist() == [int((chosen <= expert).sum()) for expert in range(7)]
