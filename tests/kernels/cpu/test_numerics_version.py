"""Lock files trust the numerics version, so the kernels' bits may not change without it."""

import hashlib
from functools import partial

import pytest
import torch
from support.bits import raw

import attnpin
from attnpin import ops
from attnpin.kernels.sets import numerics_version
from attnpin.ops.activations import KINDS, activation, gated
from attnpin.ops.norms import added_norm, layer_norm, rms_norm
from attnpin.ops.products import linear
from attnpin.ops.reductions import row_sum
from attnpin.ops.rotary import rotate
from attnpin.ops.routing import combine, spread

# After a change of bits, raise the CPU's numerics version and add its digests. Never edit one.
DIGESTS = {1: "a1cb57947a27dc33e329ca48f86576d0"}
# Each operator's results and gradients.
OPERATOR_DIGESTS = {
    1: {
        "attention": "a4f71193739add135c02ff9de1a4e162",
        "linear": "dfdf317aa3d75f3fea1e9fea22fb4593",
        "matmul": "055e484603d3ba852a2aabb672b1dc93",
        "grouped_matmul": "d3659490f148674664bcbeceb6b7765b",
        "row_sum": "efea5be2a9ebba8a09f216aef4859d57",
        "rms_norm": "5d4f9db7c15393cdb4f46202c6de231f",
        "layer_norm": "fa1e11ff4e5d095202484962d6b27d89",
        "logprobs": "4af81fc210ec85519e58d529ff35e586",
        "silu": "7b9b99d9acc0d44fe924e5f22bd1846b",
        "sigmoid": "47f600d69c079a3f3c0330b7d7d6a00f",
        "gelu": "997d7ed43e11d2cce79645e2376183fb",
        "gelu_tanh": "f69b5c58ba8aa8714455e2e8ce946169",
        "softplus": "4d1087205b0c207d2d86d74f6543488e",
        "gated_delta_rule": "1bb9c5ac54d423608b813caa6292098d",
        "decay by channel": "38895354454283fdfe27f94ac1d5703f",
        "mamba2_scan": "43da68b03b64b3c8b6b6273e091db79d",
        "causal_conv1d": "f8c6dde82c3f9901dd0bbc137cd678f5",
        "added_norm": "3be9ba55e4fe98097f819a09149a88aa",
        "gated": "896d1289e2005029113d937c3ef1cc67",
        "rotate": "e9721b5cefaa25dc99fe78cf2c4ea56e",
        "choices": "8bd03d3f18828f90fd0d02b7575e445e",
    }
}


def values(*shape, dtype):
    """From integers, since torch's random floats differ between processors."""
    steps = torch.arange(torch.Size(shape).numel()) * (2654435761 + sum(shape)) % 65521
    return ((steps - 32760) / 16384).view(shape).to(dtype)


def outputs(dtype):
    q, k, v = (values(1, 70, heads, dim, dtype=dtype) for heads, dim in ((4, 24), (2, 24), (2, 9)))
    per_head = values(4, dtype=torch.float32)
    for features in ({}, {"softcap": 5.0, "sinks": per_head, "alibi_slopes": per_head / 8}):
        yield from attnpin.attention(
            q, k, v, scale=0.2, causal=True, return_lse=True, policy="native", **features
        )
    x, weight = values(12, 600, dtype=dtype), values(20, 600, dtype=dtype)
    yield linear(x, weight, weight[:, 0])
    yield rms_norm(x, weight[0], 1e-6)
    yield layer_norm(x, weight[0], weight[1], 1e-5)
    yield attnpin.logprobs(x, torch.arange(12), temperature=0.7)
    yield from (activation(x, kind) for kind in KINDS)


def digest(tensors_in):
    found = hashlib.sha256()
    for dtype in (torch.float32, torch.bfloat16, torch.float16):
        for tensor in tensors_in(dtype):
            found.update(raw(tensor).numpy().tobytes())
    return found.hexdigest()[:32]


def test_the_bits_are_those_of_this_numerics_version():
    assert digest(outputs) == DIGESTS[numerics_version("cpu")]


def attention(q, k, v, sinks):
    features = {"softcap": 5.0, "sinks": sinks, "alibi_slopes": sinks.detach().float() / 8}
    return attnpin.attention(q, k, v, causal=True, return_lse=True, policy="native", **features)


def delta_rule(q, k, v, g, beta, state):
    return ops.gated_delta_rule(
        q, k, v, -g.abs(), beta / 2, normalize_qk=True, state=state.float(), return_state=True
    )


def mamba2(x, dt, a, b, c, d, state):
    settings = {"dt_bias": a, "dt_softplus": True, "state": state.float(), "return_state": True}
    return ops.mamba2_scan(x, dt, -a.abs(), b, c, d, **settings)


def convolution(x, weight, bias, state):
    return ops.causal_conv1d(x, weight, bias, activation="silu", state=state, return_state=True)


def rotation(q, k):
    cos, sin = values(2, 1, 70, 20, dtype=q.dtype)
    return rotate(q, k, cos, sin, 20, False, q.dtype)


def choices(x, weights):
    places = torch.arange(36).view(3, 12).T
    return combine(spread(x, places), places.flip(0), weights, x.dtype)


ROWS, KEYS, VALUES, GATES = (12, 600), (1, 70, 2, 24), (1, 70, 4, 9), (1, 70, 4)
# softmax and log_softmax are row sums of torch's own `exp`, whose bits follow the processor.
OPERATORS = {
    "attention": (attention, (1, 70, 4, 24), KEYS, (1, 70, 2, 9), (4,)),
    "linear": (ops.linear, (300, 280), (20, 280), (20,)),
    "matmul": (ops.matmul, (2, 5, 300), (2, 300, 7)),
    "grouped_matmul": (partial(ops.grouped_matmul, offs=torch.tensor([4, 11])), ROWS, (2, 600, 7)),
    "row_sum": (row_sum, ROWS),
    "rms_norm": (lambda x, w: ops.rms_norm(x, (600,), w), ROWS, (600,)),
    "layer_norm": (lambda x, w, b: ops.layer_norm(x, (600,), w, b), ROWS, (600,), (600,)),
    "logprobs": (lambda x: attnpin.logprobs(x, torch.arange(12), temperature=0.7), ROWS),
    **{kind: (partial(activation, kind=kind), ROWS) for kind in KINDS},
    "gated_delta_rule": (delta_rule, KEYS, KEYS, VALUES, GATES, GATES, (1, 4, 24, 9)),
    "decay by channel": (delta_rule, KEYS, KEYS, VALUES, (*GATES, 24), GATES, (1, 4, 24, 9)),
    "mamba2_scan": (mamba2, VALUES, GATES, (4,), KEYS, KEYS, (4,), (1, 4, 9, 24)),
    "added_norm": (lambda a, b, w: added_norm(a, b, w, 1e-6, 0.0, a.dtype), ROWS, ROWS, (600,)),
    "gated": (lambda gate, up: gated(gate, up, "silu"), ROWS, ROWS),
    "rotate": (rotation, (1, 4, 70, 24), (1, 2, 70, 24)),
    "choices": (choices, ROWS, (12, 3)),
    "causal_conv1d": (convolution, (2, 150, 20), (20, 4), (20,), (2, 20, 3)),
}


def results_and_gradients(name, dtype):
    function, *shapes = OPERATORS[name]
    leaves = [values(*shape, dtype=dtype).roll(7 * i) for i, shape in enumerate(shapes)]
    found = function(*(x.requires_grad_() for x in leaves))
    found = found if isinstance(found, tuple) else (found,)
    upstream = [values(*y.shape, dtype=y.dtype).flip(-1) for y in found]
    return [*found, *torch.autograd.grad(found, leaves, upstream)]


@pytest.mark.parametrize("name", OPERATORS)
def test_so_are_those_of_each_operator_and_its_gradient(name):
    found = digest(partial(results_and_gradients, name))
    assert found == OPERATOR_DIGESTS[numerics_version("cpu")][name]


def test_every_public_operator_has_a_digest():
    assert set(ops.__all__) - set(OPERATORS) == {"StatePool", "softmax", "log_softmax"}


def test_each_device_type_has_its_own_version():
    assert numerics_version("cuda") >= 1
    with pytest.raises(ValueError, match="'mps'"):
        numerics_version("mps")
