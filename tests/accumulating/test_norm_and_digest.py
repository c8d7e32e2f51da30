import math

import pytest
import torch
from support.bits import normal
from support.models import threads, tiny
from torch import nn

import attnpin


def with_grads(*grads):
    parameters = [nn.Parameter(torch.zeros_like(grad)) for grad in grads]
    for parameter, grad in zip(parameters, grads, strict=True):
        parameter.grad = grad.clone()
    return parameters


@pytest.mark.parametrize("order", [1, 2, math.inf])
@pytest.mark.parametrize("scale", [1e-40, 1e-20, 1.0, 1e25])
def test_the_norm_is_float64s_and_has_no_order(order, scale):
    grads = [normal(300, 70) * scale, (normal(9, seed=1) * scale).bfloat16(), torch.zeros(0)]
    true = torch.cat([x.double().flatten() for x in grads]).norm(order)
    norm = attnpin.clip_grad_norm_(with_grads(*grads), math.inf, order)
    assert abs(norm - true) <= max(2**-23 * true, 2**-149)
    with threads(3):
        other = with_grads(grads[1], grads[0].t().flip(0))
        assert attnpin.clip_grad_norm_(iter(other), math.inf, order) == norm


def test_many_small_elements_count_beside_a_large_one():
    grad = torch.full((2**21,), 2.0**-14)
    grad[0] = 1
    norm = attnpin.clip_grad_norm_(with_grads(grad)[0], 10)
    assert norm == grad.double().norm().float()


@pytest.mark.parametrize("most", [0.5, 1e3])
def test_it_clips_as_torchs_does(most):
    ours, theirs = (with_grads(normal(40, 7), normal(5, seed=1)) for _ in range(2))
    norms = attnpin.clip_grad_norm_(ours, most), nn.utils.clip_grad_norm_(theirs, most)
    torch.testing.assert_close(*norms)
    torch.testing.assert_close([x.grad for x in ours], [x.grad for x in theirs])
    assert attnpin.clip_grad_norm_([nn.Parameter(torch.ones(2))], most) == 0


@pytest.mark.parametrize("value", [math.nan, -math.nan, -math.inf])
def test_what_is_not_finite_shows(value):
    parameters = with_grads(torch.tensor([1.0, value]), torch.ones(2))
    with pytest.raises(RuntimeError, match="error_if_nonfinite"):
        attnpin.clip_grad_norm_(parameters, 1, error_if_nonfinite=True)
    assert parameters[1].grad.tolist() == [1, 1]
    assert str(attnpin.clip_grad_norm_(parameters, 1).item()) == str(abs(value))


@pytest.mark.parametrize(("most", "order"), [(1, 3), (-1, 2), (math.nan, 2)])
def test_bad_arguments_are_refused(most, order):
    with pytest.raises(ValueError, match="norm"):
        attnpin.clip_grad_norm_(with_grads(torch.ones(2)), most, order)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@torch.no_grad()
def test_the_digest_follows_each_bit_and_its_place(dtype):
    model = tiny(dtype=dtype)
    weight, seen = model.lm_head.weight, [attnpin.weights_digest(model)]
    assert seen == [attnpin.weights_digest(tiny(dtype=dtype))]
    for change in (
        lambda: weight.view(torch.int16)[3, 4].bitwise_xor_(1),
        lambda: weight[:2, :2].neg_(),
        lambda: weight.copy_(weight.flip(0)),
        lambda: weight.copy_(weight.flip(1)),
    ):
        change()
        seen.append(attnpin.weights_digest(model))
    assert len(set(seen)) == len(seen)
