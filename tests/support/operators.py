"""Accuracy of an invariant operator against torch's own in float64."""

import torch
from support.bits import with_gradients


def assert_near_float64(ours, theirs, *inputs):
    """Float32 arithmetic, then one rounding: 2e-6 of the result's scale, plus half a last place."""
    found = with_gradients(ours, *inputs)
    exact = with_gradients(theirs, *(x.double() for x in inputs))
    for index, (value, truth) in enumerate(zip(found, exact, strict=True)):
        assert value.shape == truth.shape
        rounding = torch.finfo(value.dtype).eps / 2 * truth.abs()
        allowed = rounding + 2e-6 * max(1.0, float(truth.abs().max()))
        assert ((value.double() - truth).abs() <= allowed).all(), f"result {index}"
